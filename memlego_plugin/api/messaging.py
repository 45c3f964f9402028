# SPDX-License-Identifier: Apache-2.0
"""oslo.messaging, imported so that it runs on threads."""

import warnings
from contextlib import suppress

from oslo_service import backend
from oslo_service.backend.exceptions import BackendAlreadySelected

# Both import eventlet wherever that is installed, which warns at length of its own end.
with warnings.catch_warnings(action="ignore"):
    # Some releases of oslo.messaging bind the back end, and to eventlet unless one is chosen.
    with suppress(BackendAlreadySelected):
        backend.init_backend(backend.BackendType.THREADING)
    import oslo_messaging

__all__ = ["oslo_messaging"]
