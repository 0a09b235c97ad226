"""The results of the two forms of `audit`, in words."""

from privateset.attacks.membership import Point
from privateset.cli.console import Json, paragraphs, table
from privateset.system.people import RECORD


def describe_method_audit(result: Json) -> str:
    """Describe what `privateset.audit` returned for a method."""
    evidence = (
        f"From the door's {result['answers']} answers, {result['correct']:,} of {result['guesses']:,} guesses were "
        f"right. With 95% confidence, ε is at least {result['epsilon_lower_bound']:.3f}."
    )
    return paragraphs(f"{evidence}\n\n{_verdict(result)}")


def _verdict(result: Json) -> str:
    if result["epsilon_claimed"] is None:
        return "This is the control, with no noise and no claim. It shows what the attack finds when nothing protects."
    claim = f"claim of ε = {result['epsilon_claimed']:g}"
    if result["verdict"] == "failed":
        return (
            f"FAILED: that is more than the {claim}. Send no release from this installation. "
            "A sound method fails by chance less than once in 20 audits, so run it again, and report it if it recurs."
        )
    if result["verdict"] == "passed":
        return f"Passed: that does not contradict the {claim}. A pass is evidence, not proof."
    return (
        f"No power: even perfect guesses would show only {result['best_possible']:.3f}, so this audit cannot test a "
        f"{claim}. That is not a pass. Audit the method at --eps 1."
    )


def describe_membership(result: Json, unit: str) -> str:
    """Describe what `privateset.audit` returned for a release that protects this `unit`."""
    sides = f"{result['members']:,} members and {result['non_members']:,} non-members"
    heading = f"Membership inference on the {result['target']}, with {sides}:"
    privacy_note = "These figures come from real data without noise. They are not private"
    if result["plot"] is not None:
        privacy_note += f", nor is {result['plot']}"
    return "\n\n".join([heading, _table_of_points(result), _interpretation(result, unit), f"{privacy_note}."])


def _points(result: Json) -> list[Point]:
    return [Point(**point) for point in result["points"]]


def _members_found(point: Point) -> str:
    low, high = point.interval
    return f"{point.true_positive_rate:.2%} ({low:.2%} to {high:.2%})"


def _table_of_points(result: Json) -> str:
    rows = [["False positives", "Members found (95% interval)", "The most that ε allows"]]
    for point in _points(result):
        rows.append([f"{point.false_positive_rate:.1%}", _members_found(point), f"{point.bound:.2%}"])
    if result["control"] is not None:
        rows[0].append("In the control")
        for row, point in zip(rows[1:], _points(result["control"]), strict=True):
            row.append(_members_found(point))
    return table(rows)


def _interpretation(result: Json, unit: str) -> str:
    text = f"The area under the ROC curve is {result['auc']:.3f}"
    if result["control"] is not None:
        text += f", and {result['control']['auc']:.3f} for the control"
    text += ". Guessing gives 0.5."
    for weaker in result["attacks"][1:]:
        text += f" The attack on the {weaker['target']} was weaker, with an area of {weaker['auc']:.3f}."
    text += " Single records were attacked, and a stronger attack may find more."
    if result["teacher_not_attacked"] is not None:
        text += f" The release's teacher was NOT attacked, and it may tell more. {result['teacher_not_attacked']}"
    if any(point.exceeds_bound for point in _points(result)):
        text += (
            " It found MORE than ε allows. Either the non-members differ from the members in another way, such as "
            "their source or date, or the guarantee is broken: run audit --method."
        )
    if unit != RECORD:
        text += " The unit is a person, so the non-members must be other people's records."
    return paragraphs(text)
