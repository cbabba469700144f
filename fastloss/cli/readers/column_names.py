"""The column names by which a table's label, person, image, camera and split columns are recognized."""

import re

_SUFFIXES = (
    *("id", "", "name", "no", "nr", "num", "number", "code", "key", "idx", "index", "label"),
    *("identifier", "uid", "uuid", "ref", "ids", "names"),
)


def _append_suffixes(*stems: str) -> tuple[str, ...]:
    return tuple(stem + suffix for stem in stems for suffix in _SUFFIXES)


# All names are in the form that `strip_punctuation` returns, and in order of precedence.
PERSON_NAMES = (
    *_append_suffixes("identity", "person", "subject", "patient", "participant", "speaker", "celebrity", "celeb"),
    *("pid", "spk", "spkid", "subj", "subjid", "individual", "individualid", "userid", "mrn"),
    *("patid", "ptid", "usubjid"),
)
LABEL_NAMES = (
    "label",
    "class",
    *_append_suffixes("label", "class"),
    "landmarkid",
    *PERSON_NAMES,
    "labels",
    "classes",
    "identities",
    "speakers",
)
GENERIC_NAMES = ("id", "name")  # These identify a row if their values are unique, and else a class or a person.
_IMAGE_STEMS = [stem + kind for stem in ("image", "img", "photo", "picture") for kind in ("", "file", "path")]
IMAGE_NAMES = (*_append_suffixes(*_IMAGE_STEMS, "file", "filepath", "path"), "images", "files", "paths")
CAMERA_NAMES = (*_append_suffixes("camera", "cam"), "cameras")
SPLIT_NAMES = ("split", "partition")
# These columns can group the rows, but not by class.
METADATA_NAMES = (
    *CAMERA_NAMES,
    *SPLIT_NAMES,
    *_append_suffixes("fold", "media", "template", "url"),
    "usage",
    "gender",
    "sex",
)
_UTTERANCE_NAMES = _append_suffixes("utt", "utterance", "segment", "audio", "wav", "sample")
KNOWN_NAMES = frozenset((*LABEL_NAMES, *GENERIC_NAMES, *IMAGE_NAMES, *METADATA_NAMES, *_UTTERANCE_NAMES))


def strip_punctuation(name: str) -> str:
    """Return the letters and digits of `name`, case-folded: "Patient-ID" and "patient.id" become "patientid"."""
    return re.sub(r"[\W_]+", "", name.casefold())


def resembles_label_name(name: str) -> bool:
    """Check whether `name` is a label name with a prefix or a number, such as "true_label" or "class2"."""
    return bool(re.search(r"(label|class|identity|person|subject|speaker)(id)?\d*$", strip_punctuation(name)))


def has_id_suffix(name: str) -> bool:
    """Check whether the last word of `name` is "id", as in "case_id" and "CaseID", but not in "acid"."""
    return bool(re.search(r"(?:(?:^|[\W_])(?i:u{0,2}id|identifier)|[a-z]I[dD])$", name))


def is_identifier_name(name: str) -> bool:
    """Check whether `name` suggests a column that identifies a row, an image or a person."""
    identifier_names = (*_SUFFIXES, *IMAGE_NAMES, *PERSON_NAMES, *_UTTERANCE_NAMES, "row", "case", "record", "pic")
    return has_id_suffix(name) or strip_punctuation(name) in identifier_names


def describe_columns(**columns_by_role: str | None) -> str:
    """Return a message that names the column in each role."""
    descriptions = (f"{role} {'none' if name is None else repr(name)}" for role, name in columns_by_role.items())
    return f"Columns: {', '.join(descriptions)}."
