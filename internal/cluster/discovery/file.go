package discovery

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"
)

// file reads its path at every look. That costs microseconds, and unlike inotify it follows renames,
// swapped links and directories that appear later.
type file struct {
	path string

	mu   sync.Mutex
	text []byte
	memory
}

func (f *file) Known(ctx context.Context) Result { return f.Current(ctx) }

func (f *file) Current(context.Context) Result {
	f.mu.Lock()
	defer f.mu.Unlock()
	text, err := os.ReadFile(f.path)
	switch {
	case err != nil:
		f.failed(fmt.Errorf("read the peers file: %w", err), errors.Is(err, fs.ErrNotExist))
	case f.seen && bytes.Equal(text, f.text):
		f.found(f.result.Addresses)
	default:
		addresses, bad := parseFile(text)
		for _, err := range bad {
			f.log.Warn("ignoring a bad entry in the peers file", "file", f.path, "error", err)
		}
		f.text = text
		f.found(addresses)
	}
	return f.result
}
