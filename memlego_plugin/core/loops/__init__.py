# SPDX-License-Identifier: Apache-2.0
"""What the agent does by itself, for as long as it runs."""
