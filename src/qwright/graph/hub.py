"""Models named hf://OWNER/REPO[@REVISION]/FILE."""

import posixpath
import re
from dataclasses import dataclass, replace
from pathlib import Path

from qwright.report import InputError, brief, progress

PREFIX = "hf://"


@dataclass(frozen=True)
class HubFile:
    repository: str
    revision: str | None
    file: str

    @staticmethod
    def named(name: str) -> "HubFile":
        match = re.fullmatch(r"hf://([^/]+/[^/@]+)(?:@([^/]+))?/(.+)", name)
        if match is None:
            raise InputError(f"{name} names no file. Write it as hf://OWNER/REPO/PATH/model.onnx.")
        return HubFile(match[1], match[2], match[3])

    def sibling(self, location: str) -> "HubFile":
        file = posixpath.normpath(posixpath.join(posixpath.dirname(self.file), location))
        return replace(self, file=file)

    def download(self) -> Path:
        """The file's path in the Hugging Face cache."""
        import huggingface_hub

        progress(f"Fetching {self.file}")
        try:
            return Path(
                huggingface_hub.hf_hub_download(self.repository, self.file, revision=self.revision)
            )
        except Exception as error:  # the hub's and its HTTP client's errors share no other base
            raise InputError(
                f"Cannot fetch {self.file} from {self.repository}: {brief(error, 200)}."
                " Check the name and the connection; a private model needs `hf auth login`."
            ) from error
