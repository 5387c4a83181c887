"""The file that an image's URL stands for. No URL can name a file on this machine."""

import base64
import time
from urllib.parse import unquote

from sapwood.contracts.errors import Refused
from sapwood.data.image_files import bad_image, check_bytes

FETCH_SECONDS = 20
UNREACHABLE = "image_unreachable"
"""The code of a refusal that may not come again."""


def is_data(url: str) -> bool:
    return url[:5].lower() == "data:"


def is_remote(url: str) -> bool:
    return url[:8].lower().startswith(("http://", "https://"))


def decoded(url: str) -> bytes:
    """The type that a data URL states is not read: clients often get it wrong."""
    header, _, data = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise bad_image(f"An image's data URL must begin like data:image/png;base64, and not {url!r:.40}.")
    data = "".join(unquote(data).split()).rstrip("=")
    try:
        return base64.b64decode(data + "=" * (-len(data) % 4), altchars="-_", validate=True)
    except ValueError:
        raise bad_image("An image's data is not base64.") from None


def fetched(url: str) -> bytes:
    """Errors leave out the URL's query and password, which may be secrets."""
    from http.client import HTTPException, InvalidURL
    from urllib import error, request

    opener = request.OpenerDirector()  # the usual one also opens files, and follows redirects to FTP
    for handler in ("Proxy", "Unknown", "HTTP", "HTTPS", "HTTPRedirect", "HTTPDefaultError"):
        opener.add_handler(getattr(request, f"{handler}Handler")())
    opener.add_handler(request.HTTPErrorProcessor())
    problem = f"The image at {url.partition('?')[0].rpartition('@')[2]:.200} cannot be fetched"
    file, deadline = bytearray(), time.monotonic() + FETCH_SECONDS
    try:
        asked = request.Request(url, headers={"User-Agent": "sapwood"})
        with opener.open(asked, timeout=FETCH_SECONDS) as response:
            while chunk := response.read1(1 << 16):
                file += chunk
                check_bytes(len(file))
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it takes more than {FETCH_SECONDS} s")
    except error.HTTPError as refusal:
        refusal.close()
        code = UNREACHABLE if refusal.code == 429 or refusal.code >= 500 else "invalid_image"
        raise Refused(f"{problem}: the status is {refusal.code}.", code, "messages") from None
    except (InvalidURL, ValueError):
        raise bad_image(f"{problem}: that is no valid URL.") from None
    except (OSError, HTTPException) as failure:
        cause = getattr(failure, "reason", failure)
        raise Refused(f"{problem}: {cause}.", UNREACHABLE, "messages") from None
    return bytes(file)
