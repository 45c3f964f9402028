# SPDX-License-Identifier: Apache-2.0
"""What became of each guest over the last days, in one SQLite file."""
