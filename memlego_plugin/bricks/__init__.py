# SPDX-License-Identifier: Apache-2.0
"""One folder a brick. None imports another."""
