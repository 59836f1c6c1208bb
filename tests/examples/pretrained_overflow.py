"""The overflow example on the real Flan-T5 small. `make test-pretrained` runs it."""

import linecache

import find_overflow
from tests.helpers import close

# These come from T5EncoderModel in transformers 5.27.1, in float32 and on the same texts.
TORCH_OUTPUTS = {
    (0, 3): [-0.139924, 0.041472, 0.021794, 0.031019],
    (1, 5): [-0.252853, 0.036235, 0.078906, -0.081415],
}
# Block 6 is the first whose product with `wo` passes 65504. It does so first at this index.
TORCH_INDEX = (0, 1, 6)
TORCH_LARGEST = 198129.7


def test_the_encoder_is_that_of_torch():
    output = find_overflow.in_float32(*find_overflow.load(find_overflow.MODEL, find_overflow.TEXTS))
    for position, expected in TORCH_OUTPUTS.items():
        close(output[position][:4], expected, rtol=0, atol=1e-4)


def test_the_overflow_is_found_and_repaired():
    before, after, error = find_overflow.main([])
    origin = before.origin
    assert (origin.cause, origin.operation, origin.dtype) == ("overflow", "dot_general", "float16")
    assert (origin.layer, origin.iteration, origin.index) == ("params/blocks/wo", (6,), TORCH_INDEX)
    assert '@ weights["wo"]' in linecache.getline(origin.file, origin.line)
    close(before.peaks[0].largest, TORCH_LARGEST, rtol=0.01)
    assert after.origin is None
    assert error < 0.01
