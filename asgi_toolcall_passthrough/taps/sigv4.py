"""Note who signs a model call, so that whichever tap sees that call can have its edited body signed too.

boto3, LiteLLM and the vendors' SDKs all sign with botocore. Most take only the headers from it, so the body cannot be
edited here.
"""

import re
from collections.abc import Callable, Mapping
from functools import partial, wraps
from hashlib import sha256
from typing import Any

from ..edges.binding import Binding, active_binding
from ..edges.vendor import Target

_SIGNED_HEADERS = re.compile(r"SignedHeaders=([^,\s]*)")
_BODY_HASH = "x-amz-content-sha256"
_MADE_BY_THE_SIGNER = frozenset({"authorization", "x-amz-date", "x-amz-security-token"})


def _note(binding: Binding, add_auth: Callable[[Any], None], request: Any) -> None:
    authorization = request.headers.get("Authorization", "")
    names = _SIGNED_HEADERS.search(authorization)
    if not (names and binding.context.worker.dialects.for_path(Target.of(request.method, request.url).path)):
        return
    signed = set(names[1].split(";")) - _MADE_BY_THE_SIGNER
    own = {name.lower(): value for name, value in request.headers.items() if name.lower() in signed}
    method, url, params, context = request.method, request.url, request.params, request.context

    def sign(body: bytes) -> Mapping[str, str]:
        from botocore.awsrequest import AWSRequest

        headers = dict(own)
        if "content-length" in headers:
            headers["content-length"] = str(len(body))
        if headers.get(_BODY_HASH, "UNSIGNED-PAYLOAD") != "UNSIGNED-PAYLOAD":  # botocore trusts it as given
            headers[_BODY_HASH] = sha256(body).hexdigest()
        edited = AWSRequest(method, url, headers, body, params)
        edited.context = dict(context)
        add_auth(edited)
        changed = {*_MADE_BY_THE_SIGNER, _BODY_HASH, "date"}
        return {name: value for name, value in edited.headers.items() if name.lower() in changed}

    binding.context.signers.note(authorization, sign)


def _watch(signer_class: Any) -> None:
    add_auth = signer_class.add_auth

    @wraps(add_auth)
    def watched(signer: Any, request: Any) -> Any:
        result = add_auth(signer, request)
        if (binding := active_binding()) is not None:
            try:
                _note(binding, partial(add_auth, signer), request)
            except Exception as error:
                binding.context.report_fault(error, "noting a signer")
        return result

    signer_class.add_auth = watched


def install(library: Any) -> None:
    _watch(library.SigV4Auth)


def install_for_crt(library: Any) -> None:
    """boto3 uses this signer if awscrt is installed."""
    _watch(library.CrtSigV4Auth)
