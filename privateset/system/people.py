"""What the name of a column, an array or a DICOM tag says about whose records it groups."""

import enum
import re

# The unit of data whose records are protected one by one.
RECORD = "record"
# The unit's name when its ids come from a pattern or a list.
PERSON = "person"
# The unit of DICOM files.
PATIENT_ID = "PatientID"


class NameKind(enum.IntEnum):
    """In order of preference as the unit."""

    PATIENT = 1
    PERSON = 2
    # Each belongs to one person, who may have several, as with studies and lesions.
    PART_OF_PERSON = 3
    VAGUE = 4


_ID = r"(?: ?(?:id|ids|no|nr|num|number|nummer|name|code|key|ref|uid|uuid|guid|hash|email|identifier))"
_PATIENTS = r"patient|patienten|paciente|paziente|participant|donor"
_PEOPLE = (
    r"person|individual|customer|client|cliente|kunde|kunden|user|author|member|employee|worker|student|pupil|speaker"
    r"|reviewer|respondent|caller|sender|requester|reporter|submitter|candidate|applicant|guest|buyer|shopper"
    r"|subscriber|cardholder|policyholder|claimant|resident|driver|child"
)
_ABBREVIATIONS = r"subject|subj|pat|pt|cust|usr|contact|account"
_PARTS = r"lesion|study|series|exam|visit|encounter|admission|hadm|accession|case|session|conversation|thread|slide"
_PATTERNS = {
    NameKind.PATIENT: rf"(?:{_PATIENTS})s?{_ID}?|id (?:{_PATIENTS})|mrn|nhs{_ID}|medical record{_ID}",
    NameKind.PERSON: (
        rf"(?:{_PEOPLE})s?{_ID}?|id (?:{_PEOPLE})|(?:{_ABBREVIATIONS}){_ID}|pid|ssn|e ?mail address|(?:tele)?phone{_ID}"
        r"|(?:full|last|family|screen|sur) ?name"
    ),
    NameKind.PART_OF_PERSON: rf"(?:{_PARTS})(?: ?instance)?{_ID}",
    NameKind.VAGUE: (
        rf"(?:{_ABBREVIATIONS}|{_PARTS}|name|owner|who|from|by|e ?mail|phone|group|id|uid)s?|(?:owner|group){_ID}"
        r"|(?:created|submitted|written|reported|opened) by"
    ),
}
# With one of these in front, a column is about people and does not name them, as in is_customer and n_users.
_NOT_IDS = re.compile(r"(?:is|has|new|n|num|number|count|total|type|per|of|to|for|in|out|non) ")


def kind_of_name(name: str) -> NameKind | None:
    """A name is judged by its last words, so `hashed_patient_id` is a patient's id and `patient_age` is not."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name[:200])
    words = " ".join(re.findall(r"[^\W_]+", spaced.lower()))
    if _NOT_IDS.match(words):
        return None
    for kind, pattern in _PATTERNS.items():
        any_start = "" if kind is NameKind.VAGUE else "(?:.* )?"
        if re.fullmatch(f"{any_start}(?:{pattern})", words):
            return kind
    return None


def names_a_person(unit: str) -> bool:
    return kind_of_name(unit) in (NameKind.PATIENT, NameKind.PERSON) or unit.casefold() in ("folder", "subject")
