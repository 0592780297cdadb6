"""The immediate action for each XID, from NVIDIA's Xid Catalog of October 2025."""

IGNORE, RESTART_APPLICATION = "ignore", "restart-application"

_BY_ACTION = {
    IGNORE: (
        *(37, 38, 43, 44, 63, 66, 67, 92, 93, 106, 107, 121, 137, 141, 152, 153, 157, 160, 161),
        # These only follow another XID, or an application that was killed.
        *(45, 154),
        # A guest's driver does not match the host's.
        78,
        # The catalogue has no single action for these. The drivers that send them say themselves
        # when they need a recovery.
        *range(144, 151),
        159,
        *range(162, 173),
    ),
    RESTART_APPLICATION: (
        *(8, 11, 13, 25, 31, 32, 39, 40, 41, 60, 68, 69, 70, 71, 72, 75, 76, 77, 80, 88, 89, 94),
        *range(82, 87),
        *range(96, 106),
        *range(126, 136),
        139,
    ),
    "reset": (46, 48, 62, 64, 74, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158),
    "reboot": (79, 151),
    "service": (54, 142),
}
ACTIONS = {number: action for action, numbers in _BY_ACTION.items() for number in numbers}

MEANINGS = {
    13: "an application caused a graphics engine exception",
    31: "an application caused a memory page fault",
    32: "a command stream was corrupted on its way to the GPU",
    43: "the GPU stopped processing an application's work",
    45: "work was cancelled after an earlier error",
    46: "the GPU stopped processing",
    48: "a double-bit ECC error",
    54: "a power cable is not connected",
    61: "an internal microcontroller hit a breakpoint",
    62: "an internal microcontroller halted",
    63: "memory is waiting to be retired or remapped",
    64: "memory could not be retired or remapped",
    68: "a video decoder exception",
    69: "a graphics engine class error",
    74: "an NVLink error",
    79: "the GPU has fallen off the bus",
    92: "a high rate of single-bit ECC errors",
    94: "a memory error that was contained to one application",
    95: "a memory error that could not be contained",
    109: "a context switch timed out",
    119: "the GPU's system processor did not answer",
    120: "the GPU's system processor failed",
    140: "an ECC error that could not be recovered",
    143: "the GPU failed to initialise",
    154: "the driver changed the recovery action that it asks for",
}
