"""Amazon Bedrock: its regions, and requests that are signed with botocore's credentials."""

import asyncio
import configparser
import os
import re
import time
from collections.abc import Mapping
from typing import Any

from yarl import URL

from tallyloop.core.errors import ConfigError
from tallyloop.core.limits import MIB
from tallyloop.models.clouds.shared import checked_place, first_set, importing
from tallyloop.models.credentials import REFRESH_MARGIN, Credential, CredentialSource, Unavailable

# Each of these tells botocore where to find credentials.
CREDENTIAL_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_CONFIG_FILE",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_DEFAULT_PROFILE",
    "AWS_EC2_METADATA_SERVICE_ENDPOINT",
    "AWS_PROFILE",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
)
_REGION_IN_ARN = re.compile(r"arn:[^:]*:[^:]*:([^:]+):")
# This also matches the hosts of FIPS and VPC endpoints.
_REGION_IN_HOST = re.compile(r"(?:^|\.)bedrock-runtime(?:-fips)?\.([a-z0-9-]+)\.(?:vpce\.)?amazon")
_DOMAIN_BY_REGION_PREFIX = {"cn-": "amazonaws.com.cn", "eusc-": "amazonaws.eu"}
# botocore refreshes its credentials at least ten minutes before they expire, and does not say when
# that is. So it is asked again after this many seconds.
_ASK_AGAIN_SECONDS = 60.0


def find_region(given: str | None, model: str, url: URL | None) -> str | None:
    """Return the region that the user gave, or else the ARN's, the host's or the configured one.

    There may be none only for a server of the user's, and with no sign of AWS credentials. That is
    taken for a gateway, which needs no signature.

    Raises:
        ConfigError: There is none, or it is not the name of a region.
    """
    named = _REGION_IN_ARN.match(model) or _REGION_IN_HOST.search((url and url.host) or "")
    region = (
        given
        or (named and named[1])
        or first_set("AWS_REGION", "AWS_DEFAULT_REGION")
        or _configured_region()
    )
    if not region and url is not None and not first_set("AWS_ACCESS_KEY_ID", "AWS_PROFILE"):
        return None
    if not region:
        raise ConfigError(
            "No AWS region for bedrock. Set AWS_REGION or region=, or run "
            "`aws configure set region us-east-1`."
        )
    return checked_place("AWS region", region, "us-east-1")


def usual_url(region: str) -> URL:
    """Return the address of Bedrock's runtime in a region."""
    domain = "amazonaws.com"
    for prefix, other_domain in _DOMAIN_BY_REGION_PREFIX.items():
        if region.startswith(prefix):
            domain = other_domain
    return URL(f"https://bedrock-runtime.{region}.{domain}")


def _configured_region() -> str | None:
    """Read the current profile's region. A bearer key must work without botocore."""
    profile = first_set("AWS_DEFAULT_PROFILE", "AWS_PROFILE") or "default"
    in_config = [f"profile {profile}", f'profile "{profile}"']
    if profile == "default":
        in_config.append("default")
    places = (
        (first_set("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials", [profile]),
        (first_set("AWS_CONFIG_FILE") or "~/.aws/config", in_config),
    )
    for path, sections in places:
        parser = configparser.RawConfigParser()
        try:
            parser.read(os.path.expanduser(os.path.expandvars(path)), encoding="utf-8-sig")
        except (configparser.Error, UnicodeError):  # Its message would quote a line of the file.
            raise ConfigError(f"{path} cannot be parsed. Correct it, or set AWS_REGION.") from None
        for section in sections:
            if region := parser.get(section, "region", fallback=None):
                return region
    return None


class AwsCredentials(CredentialSource):
    """Finds credentials as the AWS SDKs do: in variables, profiles, SSO or the machine's role."""

    name = "botocore"
    advice = (
        "Set AWS_BEARER_TOKEN_BEDROCK, or sign in with `aws configure` or `aws sso login`. "
        "`aws sts get-caller-identity` shows who is signed in."
    )

    def __init__(self, region: str) -> None:
        super().__init__()
        self._region = region
        self._found: Any = None

    def fetch(self) -> Credential:
        """Return the present keys, which botocore refreshes if they are about to expire."""
        with importing("botocore", "aws"):
            from botocore.auth import SigV4Auth
            from botocore.session import Session

        found = self._found
        if found is None:
            session = Session()
            session.set_config_variable("region", self._region)  # Roles are assumed there.
            found = self._found = session.get_credentials()
        if found is None:
            raise Unavailable("No AWS credentials were found.")
        keys = found.get_frozen_credentials()
        return _SigningKeys(keys, SigV4Auth(keys, "bedrock", self._region))

    def reset(self) -> None:
        """Look for credentials again next time, since a file may have new ones by then."""
        self._found = None


class _SigningKeys(Credential):
    """Signs each request with Signature Version 4."""

    def __init__(self, keys: Any, signer: Any) -> None:
        super().__init__(
            {"x-amz-security-token": keys.token} if keys.token else {},
            tuple(secret for secret in (keys.access_key, keys.secret_key, keys.token) if secret),
            time.time() + REFRESH_MARGIN + _ASK_AGAIN_SECONDS,
        )
        if not keys.access_key.isprintable():
            raise Unavailable("The AWS access key id holds characters that a header cannot carry.")
        self._signer = signer

    async def authorize(self, url: URL, headers: Mapping[str, str], body: bytes) -> dict[str, str]:
        if len(body) > MIB:  # Hashing this much would hold up the event loop.
            return await asyncio.to_thread(self._signed, url, headers, body)
        return self._signed(url, headers, body)

    def _signed(self, url: URL, headers: Mapping[str, str], body: bytes) -> dict[str, str]:
        """Return the headers with a signature added.

        These are the steps of botocore's `add_auth`, which is not used because it logs the session
        token.
        """
        from botocore.auth import SIGV4_TIMESTAMP
        from botocore.awsrequest import AWSRequest

        signer, now = self._signer, time.strftime(SIGV4_TIMESTAMP, time.gmtime())
        host = url.host_port_subcomponent or ""
        signed = {"host": host, **headers, **self.headers, "x-amz-date": now}
        # aiohttp sends `raw_path` as it is, so that is the path to sign.
        address = f"{url.scheme}://{host}{url.raw_path}"
        request = AWSRequest("POST", address, signed, body, list(url.query.items()))
        request.context["timestamp"] = now
        to_sign = signer.string_to_sign(request, signer.canonical_request(request))
        signed["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={signer.scope(request)}, "
            f"SignedHeaders={signer.signed_headers(signer.headers_to_sign(request))}, "
            f"Signature={signer.signature(to_sign, request)}"
        )
        return signed
