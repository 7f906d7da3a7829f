/* Why a call failed. */
#ifndef NVLANE_ERROR_H
#define NVLANE_ERROR_H

/* A failing call returns a negative errno value and, if it was given one of these, fills it in. */
struct nvl_error {
	int code;	    /* the errno value, positive */
	char message[1020]; /* one line of UTF-8: the cause and, where there is one, the remedy */
};

#endif
