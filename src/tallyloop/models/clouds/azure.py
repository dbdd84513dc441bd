"""Azure: tokens from Microsoft Entra ID, through azure-identity."""

from yarl import URL

from tallyloop.core.loopback import is_loopback
from tallyloop.models.clouds.shared import first_set, importing
from tallyloop.models.credentials import Credential, CredentialSource

_SCOPE = "https://ai.azure.com/.default"
_DOMAINS = (".openai.azure.com", ".services.ai.azure.com", ".cognitiveservices.azure.com")


def takes_entra(url: URL) -> bool:
    """Say whether to sign in for a server for which there is no key.

    Another host may be a gateway that needs none. It gets a token only if it is on this machine,
    and the user has set the variable that tells azure-identity which credentials to use.
    """
    if is_loopback(url.host or ""):
        return first_set("AZURE_TOKEN_CREDENTIALS") is not None
    return url.scheme == "https" and (url.host or "").endswith(_DOMAINS)


class EntraCredentials(CredentialSource):
    """Uses `DefaultAzureCredential`: a service principal, a managed identity or `az login`."""

    name = "azure-identity"
    advice = (
        "Set AZURE_OPENAI_API_KEY, or sign in with `az login` as someone who has the role "
        "Cognitive Services OpenAI User."
    )

    def fetch(self) -> Credential:
        """Find the credentials, and exchange them for an access token."""
        with importing("azure-identity", "azure"):
            from azure.identity import DefaultAzureCredential

        with DefaultAzureCredential() as found:
            token, expires_at = found.get_token(_SCOPE)
        return Credential({"authorization": f"Bearer {token}"}, (token,), expires_at)
