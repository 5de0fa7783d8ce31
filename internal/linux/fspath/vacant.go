package fspath

import (
	"errors"
	"io"
	"io/fs"
	"os"
)

// IsVacant reports whether a mount at path would hide nothing: it is absent, an empty directory or an empty file.
func IsVacant(path string) (bool, error) {
	info, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return true, nil
	case err != nil:
		return false, err
	case !info.IsDir():
		return info.Mode().IsRegular() && info.Size() == 0, nil
	}
	dir, err := os.Open(path)
	if err != nil {
		return false, err
	}
	defer func() { _ = dir.Close() }()
	if _, err = dir.Readdirnames(1); errors.Is(err, io.EOF) {
		return true, nil
	}
	return false, err
}
