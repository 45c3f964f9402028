# SPDX-License-Identifier: Apache-2.0
"""oslo.messaging, imported quietly."""

import warnings

# It imports eventlet wherever that is installed, which warns at length of its own end.
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import oslo_messaging

__all__ = ["oslo_messaging"]
