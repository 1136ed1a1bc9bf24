"""The removal of a URL's credentials from what errors show."""

import re

_USER = re.compile(r"(?<=://)[^/\s:]*:\S*@")
_SETTING = re.compile(
    r"""([?&][\w-]*(?:sig|signature|token|secret|password|credential|key)=)[^&\s'"]+""",
    re.IGNORECASE,
)


def without_credentials(text: str) -> str:
    """Return the text without the passwords, keys and signatures of the URLs in it."""
    return _SETTING.sub(r"\1...", _USER.sub("", text))


def safe_cause(error: BaseException) -> BaseException | None:
    """Return the error, or None if a traceback of it would show credentials."""
    link: BaseException | None = error
    while link is not None:
        if without_credentials(text := str(link)) != text:
            return None
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return error
