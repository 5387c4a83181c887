"""Pushing an export to the Hugging Face Hub."""

from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, errors, get_token
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from sapwood.core.errors import InputError, RunError


@dataclass(frozen=True)
class HubRepository:
    """A new or empty model repository, which is private unless `is_public`."""

    name: str
    is_public: bool = False

    def check(self) -> None:
        """Raise InputError for whatever can be known to stop the push. Nothing is created."""
        try:
            validate_repo_id(self.name)
        except errors.HFValidationError as error:
            raise InputError(str(error), "--push") from None
        if "/" not in self.name:
            raise InputError(f'"{self.name}" has no owner. Write it as OWNER/NAME.', "--push")
        if not get_token():
            raise InputError(
                "there is no Hugging Face token. Run `hf auth login`, or set HF_TOKEN.", "--push"
            )
        hub = HfApi()
        try:
            hub.whoami()
            existing = hub.model_info(self.name)
        except errors.RepositoryNotFoundError:
            return
        except Exception as error:  # the hub's own, or those of whichever HTTP library it uses
            raise InputError(f"the hub cannot be used: {_first_line(error)}", "--push") from None
        if any(file.rfilename != ".gitattributes" for file in existing.siblings or ()):
            fix = f"Name a new one, or leave out --push and then run `hf upload {self.name} DIR`."
            raise InputError(f"{self.name} already has files, and nothing is overwritten. {fix}", "--push")
        if not (existing.private or self.is_public):
            raise InputError(f"{self.name} is public. Add --public to push to it.", "--push")

    def push(self, folder: Path) -> str:
        """Create the repository, upload the folder, and return the repository's URL."""
        hub = HfApi()
        try:
            url = hub.create_repo(self.name, private=not self.is_public, exist_ok=True)
            hub.upload_folder(repo_id=self.name, folder_path=folder, commit_message="Add the trained model")
        except Exception as error:
            retry = f"hf upload {self.name} {folder}{'' if self.is_public else ' --private'}"
            kept = f"The export is whole in {folder}. Try again with: {retry}"
            raise RunError(f"The push failed: {_first_line(error)}\n{kept}") from None
        return str(url)


def _first_line(error: Exception) -> str:
    """Return what the hub said, or else the start of the error."""
    return str(getattr(error, "server_message", None) or error).strip().partition("\n")[0]
