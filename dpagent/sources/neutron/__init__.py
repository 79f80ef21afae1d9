"""The model from an unmodified neutron-server, over oslo.messaging. Nothing here imports `neutron`."""
