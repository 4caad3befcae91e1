"""The hook for torchopt."""

import mer_plugin


class MERHook(mer_plugin.MERHook):
    """`mer_plugin.MERHook` for torchopt: call `loss = mer(loss, net)` before `recover_state_dict`.

    Create it before the first inner step, while `net` still holds the initial parameters.
    """

    cut_off_remedy = (
        "Restore the network from torchopt.extract_state_dict(net, by='reference'), "
        "and create the hook before the first inner step"
    )
