# SPDX-License-Identifier: Apache-2.0
"""What the agent does when it is asked to."""
