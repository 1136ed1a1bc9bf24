"""Groups of file name extensions that mean the same format."""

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
