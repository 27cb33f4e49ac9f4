"""Recognising files whose purpose is to hold credentials, so that they are not copied to the fleet's storage."""

import os
import re

from fleet.model import credentials

_FOLDER = re.compile(r"(?:^|/)(?:\.(?:ssh|aws|azure|gnupg|kube|kaggle|oci|secrets)|\.config/(?:gcloud|gh|rclone))/")
_FILE = re.compile(
    r"(?:^|/)(?:\.env(?:[._-][^/]*)?|[._]netrc"
    r"|\.(?:envrc|secrets?|pypirc|npmrc|git-credentials|pgpass|s3cfg|boto|vault-token|databrickscfg|comet\.config)"
    r"|id_(?:rsa|dsa|ecdsa|ed25519)(?:_sk)?|kaggle\.json|rclone\.conf|clearml\.conf|kubeconfig|client_secret[^/]*\.json"
    r"|\.?(?:secrets?|credentials)\.(?:json|ya?ml|toml|ini|env)"
    r"|\.docker/config\.json|\.dvc/config\.local|\.?huggingface/(?:token|stored_tokens)"
    r"|[^/]*\.(?:p12|pfx|jks|keystore|ppk|keytab))$"
)
_TEMPLATE = re.compile(r"\.env[._-](?:[^/]*\.)?(?:example|sample|template|dist|defaults)$")
_MAY_HOLD_KEY = ("", ".pem", ".key", ".p8", ".asc", ".crt", ".txt", ".json", ".env", ".token", ".bak", ".old")
_MAX_KEY_FILE_BYTES = 32 * 1024
_PRIVATE_KEY = re.compile(r'(?m)(?:^|"private_key": *")-----BEGIN [A-Z ]{0,40}PRIVATE KEY(?: BLOCK)?-----')
_AWS_PROFILE = re.compile(r"(?mi)^aws_secret_access_key *= *[\w/+]{16}")
_SAVED_LOGIN = re.compile(r'"token": *"flt_[0-9a-f]{48}')
_ASSIGNMENT = re.compile(r"""(?m)^(?:export +)?(\w+) *= *["']?([^"'\r\n]*)""")


def holds_credentials(folder: str | os.PathLike[str], name: str, *, may_be_link: bool = True) -> bool:
    """Whether `name`, a relative path in `folder`, is a key file. A subfolder's name ends in a slash.

    It goes by the name, by the name of a link's target, and by the contents of small files. Source code is never a key
    file, whatever has been written in it.
    """
    if _is_known(name):
        return True
    extension = os.path.splitext(name)[1].lower()
    if extension == ".py" and not may_be_link:  # Most of a project's files, so this comes before any system call.
        return False
    path = os.path.join(folder, name.rstrip("/"))
    is_folder = name.endswith("/")
    if os.path.islink(path) and _is_known(os.path.realpath(path) + ("/" if is_folder else "")):
        return True
    return not is_folder and extension in _MAY_HOLD_KEY and _contains_key(path)


def _is_known(name: str) -> bool:
    return bool(_FOLDER.search(name) or (_FILE.search(name) and not _TEMPLATE.search(name)))


def _contains_key(path: str) -> bool:
    try:
        if not os.path.isfile(path) or os.path.getsize(path) > _MAX_KEY_FILE_BYTES:
            return False
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            text = file.read()
    except OSError:
        return False  # Whoever goes on to copy the file meets the same error, and reports it.
    if any(each.search(text) for each in (_PRIVATE_KEY, _AWS_PROFILE, _SAVED_LOGIN)) or credentials.is_token(
        text.strip()
    ):
        return True
    return path.endswith(".env") and any(credentials.is_credential(*pair) for pair in _ASSIGNMENT.findall(text))
