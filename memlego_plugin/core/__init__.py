# SPDX-License-Identifier: Apache-2.0
"""The agent's model of a host and its guests. It knows bricks only through `brick`."""
