"""GLM-4.5 to 4.7: DeepSeek's routing, with grouped-query attention or, in the Flash models, latent attention."""

from nibble.policy.models.families.deepseek import SERVING, requires
from nibble.policy.models.family import Family

FAMILIES = (
    Family("glm4_moe", "GLM-4.5", requires=requires, rotates_part=True, mtp_layers=1),
    Family("glm4_moe_lite", "GLM-4.7-Flash", requires=requires, mtp_layers=1, serving=SERVING),
)
