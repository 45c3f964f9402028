# SPDX-License-Identifier: Apache-2.0
"""The guest's side as the host hands it out: the bundle, packages and vendor data."""
