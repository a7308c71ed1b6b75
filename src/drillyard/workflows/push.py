"""`drillyard push`: a run's model, on the Hugging Face Hub."""

import json
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from httpx2 import TransportError
from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from drillyard.errors import DrillyardError, InputError, summary
from drillyard.options import ExportOptions, PushOptions
from drillyard.verdict.evaluation import Figures
from drillyard.workflows.export import files_in, finished_run, write_export
from drillyard.workflows.settings import settle

log = logging.getLogger(__name__)
# What an earlier push may have left. Beside other weights, it would be loaded in their place.
EARLIER = ["adapter_config.json", "adapter_model.*", "config.json", "model*.safetensors*", "agents.json"]


def push(run: str | os.PathLike[str], repo: str, **given: Any) -> Figures:
    """Upload the weights, the tokenizer and the card, and return the list of files. The keywords are the flags."""
    options, folder = settle(PushOptions, given), finished_run(run)
    with _hub(repo):
        validate_repo_id(repo)
    repo = repo if options.dry_run else require_login(repo, options.public)
    format = options.format or ("adapter" if (folder.path / "adapter").is_dir() else "merged")
    settings = options.model_dump(include=set(ExportOptions.model_fields)) | {"format": format}
    with tempfile.TemporaryDirectory(prefix=".push-", dir=folder.path) as staged:  # /tmp may be too small
        write_export(folder, Path(staged), ExportOptions.model_validate(settings), repo)
        files = {name: _made_public(file) for name, file in files_in(Path(staged)).items()}
        result = {"repo": repo, "private": not options.public, "files": files}
        if options.dry_run:
            return result
        with _hub(repo):
            url = HfApi().create_repo(repo, private=not options.public, exist_ok=True)
            HfApi().upload_folder(
                repo_id=repo, folder_path=staged, commit_message=options.message, delete_patterns=EARLIER
            )
            private = HfApi().model_info(repo).private
    return result | {"url": str(url), "private": bool(private)}


def require_login(repo: str, public: bool = False) -> str:
    """Refuse what could not be uploaded, or would be seen by all. Returns the repository's full name."""
    with _hub(repo):
        validate_repo_id(repo)
        if not get_token():
            raise InputError("Pushing needs a Hugging Face login. Run `hf auth login`, or set HF_TOKEN.")
        user = HfApi().whoami()
        owner, _, name = repo.rpartition("/")
        if (owner or user["name"]).lower() not in [each["name"].lower() for each in (user, *user.get("orgs", ()))]:
            raise InputError(
                f"You are logged in as {user['name']}, who cannot write to {owner}. Try {user['name']}/{name}."
            )
        if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise InputError("Your Hugging Face token can only read. Log in with one that can write.")
        repo = f"{owner or user['name']}/{name}"
        if not public and HfApi().repo_exists(repo) and not HfApi().model_info(repo).private:
            raise InputError(
                f"{repo} exists and is public. Choose another name, or run `drillyard push` with --public."
            )
    return repo


def _made_public(file: Path) -> int:
    """Take this machine's folders out of the file, and return its size."""
    if file.name.endswith("config.json"):
        values = json.loads(file.read_bytes())
        local = {key: Path(own).name for key, own in values.items() if isinstance(own, str) and os.path.isabs(own)}
        if base := local.get("base_model_name_or_path"):
            log.warning("The base model is the local folder '%s'. Others need it too, or push --format merged.", base)
        file.write_text(json.dumps(values | local, indent=2) + "\n")
    if (token := get_token()) and file.suffix not in (".safetensors", ".gguf") and token.encode() in file.read_bytes():
        raise InputError(f"{file.name} would hold your Hugging Face token. Take it out of the system prompt or tools.")
    return file.stat().st_size


@contextmanager
def _hub(repo: str) -> Iterator[None]:
    try:
        yield
    except HFValidationError:
        raise InputError(f"'{repo}' is no name for a repository. Give it as owner/name.") from None
    except HfHubHTTPError as error:
        if (status := error.response.status_code) in (401, 403):
            raise InputError(
                f"The Hub refuses your token ({status}). Run `hf auth login` with one that can write."
            ) from None
        raise DrillyardError(f"The Hub failed with status {status}. Try `drillyard push` again.") from error
    except (TransportError, OfflineModeIsEnabled) as error:
        raise DrillyardError(f"The Hub cannot be reached. {summary(error)}") from error
