# SPDX-License-Identifier: Apache-2.0
"""What runs inside nova's services. Nothing else imports nova."""
