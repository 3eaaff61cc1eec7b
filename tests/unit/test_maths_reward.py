import pytest

from workers.rewards.maths import lenient


@pytest.mark.parametrize(
    ("label", "response", "reward"),
    [
        ("48/2 = <<48/2=24>>24, so 48+24 = 72\n#### 72", "She sold 24 in May, so 72 in all.", 1),
        ("48/2 = 24\n#### 72", "She sold 24.", 0),
        ("#### 1,080", "The answer is $1080.", 1),
        ("18", "3 * 6 = 18\n#### 18", 1),
        (18, "\\boxed{18.0}", 1),
        (0, "The answer is 0", 1),
        (1e-05, "0.00001", 1),
        ("-3", "The answer is 3", 0),
        ("\\frac{1}{2}", "It is \\boxed{0.5}", 1),
        ("So $\\boxed{2\\sqrt{2}}$.", "\\boxed{\\sqrt{8}}", 1),
        ("4", "<think>\\boxed{4}? No.</think> It is 5.", 0),
        ("4", "", 0),
    ],
)
def test_scores(label, response, reward):
    assert lenient(response, label) == reward
