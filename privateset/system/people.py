"""What the name of a column, an array or a DICOM tag says about whose records it groups."""

import enum
import re

# The unit of data whose records are protected one by one.
VOLUME = "volume"  # The unit of slices whose data names no people.
RECORD = "record"
# The unit's name when its ids come from a pattern or a list.
PERSON = "person"
# The unit of DICOM files.
PATIENT_ID = "PatientID"

# Only this much of a name is looked at, which keeps the patterns quick on any header.
_MAX_NAME_LENGTH = 200


class NameKind(enum.IntEnum):
    """What a name suggests that its values identify. A lower kind is preferred as the unit."""

    PATIENT = 1
    PERSON = 2
    # Something that belongs to one person, who may have several, such as a study or a lesion.
    PART_OF_PERSON = 3
    # Something that may or may not be a person, such as an `owner` or an `id`.
    VAGUE = 4


def _any_of(*patterns: str) -> str:
    return f"(?:{'|'.join(patterns)})"


def _any_word(words: str) -> str:
    return _any_of(*words.split())


# The patterns are matched against a name's words, in lower case and with one space between them.
_ID_WORD = _any_word("id ids no nr num number nummer name code key ref uid uuid guid hash email identifier")
# This may follow a noun with or without a space, as in "patient id" and "patientid".
_ID = f"(?: ?{_ID_WORD})"
_PATIENT = _any_word("patient patienten paciente paziente participant donor")
_PERSON = _any_word(
    "person individual customer client cliente kunde kunden user author member employee worker student pupil speaker "
    "reviewer respondent caller sender requester reporter submitter candidate applicant guest buyer shopper "
    "subscriber cardholder policyholder claimant resident driver child"
)
# These name a person only with an id word after them. An email's `subject`, for one, is no person.
_PERSON_IF_ID = _any_word("subject subj pat pt cust usr contact account")
_PART = _any_word(
    "lesion study series exam visit encounter admission hadm accession case session conversation thread slide"
)
_VAGUE_WORD = _any_of(_PERSON_IF_ID, _PART, "e ?mail", _any_word("name owner who from by phone group id uid"))
# Any words may stand before a clear name. A vague one must be the whole name.
_ANY_START = "(?:.* )?"

_PATIENT_NAME = _any_of(
    f"{_PATIENT}s?{_ID}?",
    f"id {_PATIENT}",
    "mrn",
    f"nhs{_ID}",
    f"medical record{_ID}",
)
_PERSON_NAME = _any_of(
    f"{_PERSON}s?{_ID}?",
    f"id {_PERSON}",
    f"{_PERSON_IF_ID}{_ID}",
    "pid",
    "ssn",
    "e ?mail address",
    f"(?:tele)?phone{_ID}",
    "(?:full|last|family|screen|sur) ?name",
)
_PART_NAME = f"{_PART}(?: ?instance)?{_ID}"
_VAGUE_NAME = _any_of(
    f"{_VAGUE_WORD}s?",
    f"(?:owner|group){_ID}",
    "(?:created|submitted|written|reported|opened) by",
)
_PATTERNS = {
    NameKind.PATIENT: _ANY_START + _PATIENT_NAME,
    NameKind.PERSON: _ANY_START + _PERSON_NAME,
    NameKind.PART_OF_PERSON: _ANY_START + _PART_NAME,
    NameKind.VAGUE: _VAGUE_NAME,
}
# With one of these words in front, a column is about people and does not name them, as in is_customer and n_users.
_NOT_AN_ID_START = _any_word("is has new n num number count total type per of to for in out non") + " "


def _words_of(name: str) -> str:
    """A name in camel case, or with any separators, as words in lower case with one space between them."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name[:_MAX_NAME_LENGTH])
    return " ".join(re.findall(r"[^\W_]+", spaced.lower()))


def kind_of_name(name: str) -> NameKind | None:
    """What a name's values identify, or None if they seem to identify nobody.

    A name is judged by its last words, so `hashed_patient_id` is a patient's id and `patient_age` is not.
    """
    words = _words_of(name)
    if re.match(_NOT_AN_ID_START, words):
        return None
    for kind, pattern in _PATTERNS.items():
        if re.fullmatch(pattern, words):
            return kind
    return None


def names_a_person(unit: str) -> bool:
    """Whether a statement may say that the unit of this name is a person."""
    return kind_of_name(unit) in (NameKind.PATIENT, NameKind.PERSON) or unit.casefold() in ("folder", "subject")
