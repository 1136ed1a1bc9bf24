"""The extensions of file names that mean one format."""

SPELLINGS = (
    ("jpg", "jpeg", "jpe", "jfif"),
    ("tif", "tiff"),
    ("heic", "heif"),
    ("dcm", "dicom"),
    ("mpg", "mpeg"),
    ("wav", "wave"),
    ("aif", "aiff"),
    ("mid", "midi"),
    ("htm", "html"),
    ("md", "markdown"),
    ("yml", "yaml"),
    ("jsonl", "ndjson"),
    ("h5", "hdf5"),
)
