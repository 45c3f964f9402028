# SPDX-License-Identifier: Apache-2.0
"""The pipe brick: a trust group's traffic goes through a region of shared memory."""
