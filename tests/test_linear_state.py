"""The recurrent part by itself, as a plugin that derives from it calls it."""

import torch

from kvplugins_policies.linear import LinearState


def test_a_crop_past_the_start_is_refused():
    part = LinearState()
    assert [part.can_crop(tokens) for tokens in (0, 1)] == [True, False]
    part.start_recording()
    part.update_conv(torch.ones(1, 2, 3), slot=0, width=4)
    assert [part.can_crop(tokens) for tokens in (3, 4)] == [True, False]
