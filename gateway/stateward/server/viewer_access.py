"""Who may use the viewer: whoever sends the control token, or the cookie that signing in with it sets."""

import hmac
import time

from starlette.requests import Request
from starlette.responses import Response

from stateward.server.tokens import has_bearer, token_matches

SESSION_SECONDS = 12 * 3600


class Access:
    """The cookie is a signed expiry time, never the token.

    Browsers send a cookie to every port of a host, so another local server could see it, and the token opens `/v1` too.
    """

    def __init__(self, token: str, path: str) -> None:
        self._token = token
        self._path = path
        # Two viewers on one host would otherwise sign each other's users out.
        self._cookie = f"stateward_{self._signed('cookie name')[:4]}"

    def is_token(self, given: str | None) -> bool:
        return token_matches(given, self._token)

    def admits(self, request: Request) -> bool:
        return self._has_bearer(request) or self._has_session(request)

    def csrf(self, request: Request) -> str:
        """What a form must carry, and a page of another origin cannot know."""
        return self._signed(f"form {request.cookies.get(self._cookie, '')}")

    def may_post(self, request: Request, csrf: str | None) -> bool:
        """A browser never adds a bearer token by itself, so only a cookie needs the form's proof."""
        return self._has_bearer(request) or (self._has_session(request) and token_matches(csrf, self.csrf(request)))

    def sign_in(self, request: Request, response: Response) -> None:
        expiry = str(int(time.time()) + SESSION_SECONDS)
        response.set_cookie(
            self._cookie,
            f"{expiry}.{self._signed(f'session {expiry}')}",
            max_age=SESSION_SECONDS,
            path=self._path,
            httponly=True,
            samesite="lax",
            secure=request.url.scheme == "https" or request.headers.get("x-forwarded-proto") == "https",
        )

    def sign_out(self, response: Response) -> None:
        response.delete_cookie(self._cookie, path=self._path, httponly=True)

    def _has_bearer(self, request: Request) -> bool:
        return has_bearer(request.headers, self._token)

    def _has_session(self, request: Request) -> bool:
        expiry, _, signature = request.cookies.get(self._cookie, "").partition(".")
        return token_matches(signature, self._signed(f"session {expiry}")) and time.time() < int(expiry)

    def _signed(self, text: str) -> str:
        key, message = (each.encode(errors="surrogatepass") for each in (self._token, text))
        return hmac.new(key, message, "sha256").hexdigest()
