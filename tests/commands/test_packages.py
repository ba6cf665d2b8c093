"""`doctor` names a TensorRT that suits the card and the driver."""

import pytest

from migrate.commands.packages import Card, advice


@pytest.mark.parametrize(
    ("capability", "cuda", "present", "absent"),
    [
        ((5, 3), (10, 2), "python3-libnvinfer", "pip"),
        ((8, 7), (12, 6), "python3-libnvinfer", "pip"),
        ((6, 1), (12, 2), "'tensorrt<9'", "tensorrt-rtx"),
        ((7, 0), (13, 0), "'tensorrt-cu12<10.5'", "cu13"),
        ((8, 6), (12, 4), "'tensorrt-rtx-cu12<1.7'", "cu13"),
        ((9, 0), (13, 0), "pip install tensorrt-cu13", "RTX supports"),
    ],
)
def test_the_package_suits_the_card(capability, cuda, present, absent):
    text = " ".join(advice(Card("card", capability, cuda)))
    assert present in text
    assert absent not in text
