/* A stand-in for nvidia-smi. It passes its arguments to the test, and does as the test replies. */
#include <stdio.h>

int main(int count, char **arguments)
{
	FILE *question = fopen("/question", "w");
	for (int i = 1; i < count; i++)
		fprintf(question, "%s ", arguments[i]);
	fclose(question);

	FILE *reply = fopen("/reply", "r");
	int status = fgetc(reply) - '0';
	for (int each; (each = fgetc(reply)) != EOF;)
		putchar(each);
	return status;
}
