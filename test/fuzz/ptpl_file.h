/* The contents of a ptpl_file, through the real reader and writer. */
#pragma once

/* Leaves the file behind. */
void ptpl_file_try(const char *path);
