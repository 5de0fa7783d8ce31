package filesystem

import (
	"os"

	"golang.org/x/sys/unix"
)

// TryReflink returns nil if files in a directory can share their blocks. It works
// on files without a name, which cannot be left behind.
func TryReflink(dir string) error {
	var files [2]*os.File
	for i := range files {
		file, err := os.OpenFile(dir, os.O_RDWR|unix.O_TMPFILE, 0o600)
		if err != nil {
			return err
		}
		defer func() { _ = file.Close() }()
		files[i] = file
	}
	if _, err := files[0].Write(make([]byte, 4096)); err != nil {
		return err
	}
	return unix.IoctlFileClone(int(files[1].Fd()), int(files[0].Fd()))
}
