/* Parsers for the kernel's text. None does I/O or reads past `size`. */
#ifndef DEVSCAN_PARSE_H
#define DEVSCAN_PARSE_H

#include "devscan.h"

/* Is `name` exactly `prefix` and a minor number? Connectors, such as card0-DP-1, are not. */
bool devscan_is_numbered(const char *name, const char *prefix);

/* A sysfs number, decimal or 0x-prefixed, with white space around it. */
bool devscan_parse_int(const char *text, size_t size, int *value);

/* Returns false for a malformed uevent, and for one about a device that cannot be a GPU. */
bool devscan_parse_uevent(const char *message, size_t size, struct devscan_event *event);

#endif
