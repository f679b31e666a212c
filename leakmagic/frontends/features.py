"""The features that take part in a check, however it is started."""

from leakmagic.engine.feature import Feature
from leakmagic.features.fixes.feature import FixesFeature
from leakmagic.features.peak.failure import Failure
from leakmagic.features.peak.feature import PeakFeature, PeakHint
from leakmagic.features.recompiles.feature import RecompilesFeature
from leakmagic.features.rewind.feature import RewindFeature
from leakmagic.features.workers.feature import WorkersFeature


def standard_features(peak: bool = False) -> list[Feature]:
    """Return new features for one session. They amend the report in this order."""
    height = PeakFeature() if peak else PeakHint()
    return [RewindFeature(), WorkersFeature(), RecompilesFeature(), FixesFeature(), Failure(), height]
