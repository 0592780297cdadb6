#include "parse.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool devscan_is_numbered(const char *name, const char *prefix)
{
	size_t skip = strlen(prefix);
	if (strncmp(name, prefix, skip) != 0)
		return false;
	size_t digits = strspn(name + skip, "0123456789");
	return digits >= 1 && digits <= 7 && name[skip + digits] == '\0'; /* minors have 20 bits */
}

bool devscan_parse_int(const char *text, size_t size, int *value)
{
	char copy[32], *end;
	while (size && isspace((unsigned char)text[size - 1]))
		size--;
	if (!size || size >= sizeof copy)
		return false;
	memcpy(copy, text, size);
	copy[size] = '\0';

	errno = 0;
	long number = strtol(copy, &end, strpbrk(copy, "xX") ? 16 : 10);
	if (errno || end != copy + size || number < INT_MIN || number > INT_MAX)
		return false;
	*value = (int)number;
	return true;
}

/* What follows `key` in a message that ends with a NUL, or NULL. */
static const char *field(const char *message, size_t size, const char *key)
{
	size_t skip = strlen(key);
	for (const char *at = message; at < message + size; at += strlen(at) + 1)
		if (strncmp(at, key, skip) == 0)
			return at + skip;
	return NULL;
}

static bool is(const char *value, const char *wanted)
{
	return value && strcmp(value, wanted) == 0;
}

static enum devscan_kind kind_of_change(const char *message, size_t size, const char *wedged)
{
	static const struct {
		const char *key, *value;
		enum devscan_kind kind;
	} signals[] = {
		{"ERROR=", "1", DEVSCAN_RESET_BEGUN},
		{"RESET=", "1", DEVSCAN_RESET_BEGUN},
		{"ERROR=", "0", DEVSCAN_RESET_DONE},
		{"ERROR_EVENT=", "BEGIN_RECOVERY", DEVSCAN_AER_BEGUN},
		{"ERROR_EVENT=", "FAILED_RECOVERY", DEVSCAN_AER_FAILED},
		{"ERROR_EVENT=", "SUCCESSFUL_RECOVERY", DEVSCAN_AER_DONE},
	};
	if (wedged && !is(wedged, "none")) /* "none": the driver has recovered it already */
		return DEVSCAN_WEDGED;
	for (size_t i = 0; i < sizeof signals / sizeof signals[0]; i++)
		if (is(field(message, size, signals[i].key), signals[i].value))
			return signals[i].kind;
	return DEVSCAN_UPDATED;
}

bool devscan_parse_uevent(const char *message, size_t size, struct devscan_event *event)
{
	if (!size || message[size - 1] != '\0')
		return false;
	const char *at = strchr(message, '@'); /* the first string is action@devpath */
	if (!at || strlen(at + 1) >= sizeof event->name)
		return false;
	const char *subsystem = field(message, size, "SUBSYSTEM=");
	if (!is(subsystem, "drm") && !is(subsystem, "accel") && !is(subsystem, "pci"))
		return false;

	const char *wedged = field(message, size, "WEDGED=");
	if (field(message, size, "SYNTH_UUID=")) /* written to a uevent file: nothing happened */
		event->kind = DEVSCAN_UPDATED;
	else if (strncmp(message, "remove@", 7) == 0)
		event->kind = DEVSCAN_REMOVED;
	else if (strncmp(message, "change@", 7) == 0)
		event->kind = kind_of_change(message, size, wedged);
	else
		event->kind = DEVSCAN_UPDATED;
	snprintf(event->detail, sizeof event->detail, "%s", wedged ? wedged : "");
	event->watch = -1;
	strcpy(event->name, at + 1);
	return true;
}
