"""Loaded by the LiteLLM servers of the tests, to keep them from a rare crash that needs no middleware.

The finalizer of LiteLLM's streams sets context variables. On Python 3.11 the garbage collector can run it in the middle of
another `ContextVar.set`, which is a segmentation fault: https://github.com/python/cpython/issues/148891.
"""

import sys

import wrapt

if sys.version_info < (3, 12):

    @wrapt.when_imported("litellm.litellm_core_utils.streaming_handler")
    def remove_the_finalizer(module):
        del module.CustomStreamWrapper.__del__
