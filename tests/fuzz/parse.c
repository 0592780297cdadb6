/* libFuzzer gives each input a buffer of its exact size, so ASan sees any read past it. */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "parse.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	const char *text = (const char *)data;

	struct devscan_event event;
	memset(&event, 0xff, sizeof event);
	if (devscan_parse_uevent(text, size, &event)) {
		assert(event.kind >= DEVSCAN_REMOVED && event.kind <= DEVSCAN_AER_DONE);
		assert(strcmp(event.name, strchr(text, '@') + 1) == 0);
		assert(memchr(event.detail, '\0', sizeof event.detail));
		assert(event.kind != DEVSCAN_WEDGED || strcmp(event.detail, "none") != 0);
	}

	int value, again;
	char printed[16];
	if (devscan_parse_int(text, size, &value)) {
		int length = snprintf(printed, sizeof printed, "%d\n", value);
		assert(devscan_parse_int(printed, (size_t)length, &again) && again == value);
	}

	/* The scanner copies a name that passes into a node's record. */
	char *name = strndup(text, size);
	if (devscan_is_numbered(name, "renderD"))
		assert(strlen(name) < sizeof ((struct devscan_node *)0)->name);
	free(name);
	return 0;
}
