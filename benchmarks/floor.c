/* The least that any plugin could do: a byte on standard output for each deletion in a directory. */
#include <sys/inotify.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	char events[4096];
	int inotify = inotify_init();
	if (argc != 2 || inotify_add_watch(inotify, argv[1], IN_DELETE) < 0)
		return 1;
	while (write(STDOUT_FILENO, "", 1) == 1 && read(inotify, events, sizeof events) > 0)
		;
	return 0;
}
