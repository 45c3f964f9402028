# SPDX-License-Identifier: Apache-2.0
"""The least of a neutron back end: it binds every port as a tap."""

from neutron_lib.api.definitions import portbindings
from neutron_lib.plugins.ml2 import api


class TapDriver(api.MechanismDriver):
    connectivity = portbindings.CONNECTIVITY_L2

    def initialize(self):
        pass

    def bind_port(self, context):
        context.set_binding(context.segments_to_bind[0][api.ID], "tap", {}, status="ACTIVE")
