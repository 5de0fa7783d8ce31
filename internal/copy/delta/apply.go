package delta

import (
	"context"
	"errors"
	"io"
	"os"

	"golang.org/x/sync/errgroup"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/blocks"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
)

// receiver applies one stream.
type receiver struct {
	ctx     context.Context
	in      *reader
	options Options
	editor  tree.Editor
	// out is the writer of the last regular file, or nil. It is flushed at that file's end, and at each checkpoint.
	out *blocks.Output
	// sync makes all that has been applied durable.
	sync func() error
	// saving makes one checkpoint at a time, while the stream goes on. It is waited for before anything is closed.
	saving errgroup.Group
}

func apply(ctx context.Context, from io.Reader, path string, o Options) error {
	payload := buffers.Get().(*buffer)
	defer buffers.Put(payload)
	r := &receiver{ctx: ctx, in: newReader(from, payload), options: o}
	first, err := r.in.read()
	switch {
	case err != nil:
		return err
	case first.number != version:
		return damaged("it has version %d, and this driver knows only %d: run the same release on both nodes", first.number, version)
	case first.kind == beginImage:
		return r.image(path)
	case first.kind == beginTree:
		return r.tree(path)
	default:
		return unexpected(first)
	}
}

// next returns the next record that asks for a change.
func (r *receiver) next() (record, error) {
	for {
		if err := r.ctx.Err(); err != nil {
			return record{}, err
		}
		next, err := r.in.read()
		if err != nil || next.kind != checkpoint {
			return next, err
		}
		if r.options.Checkpoint == nil {
			continue
		}
		if err := r.saving.Wait(); err != nil {
			return record{}, err
		}
		if r.out != nil {
			if err := r.out.Flush(); err != nil {
				return record{}, err
			}
		}
		r.saving.Go(func() error {
			if err := r.sync(); err != nil {
				return err
			}
			return r.options.Checkpoint(next.number)
		})
	}
}

// awaitCheckpoint waits for the checkpoint under way, whose failure takes the place of any other.
func (r *receiver) awaitCheckpoint(result *error) {
	if err := r.saving.Wait(); err != nil {
		*result = err
	}
}

func (r *receiver) image(path string) (err error) {
	file, _, err := openImage(path, os.O_RDWR)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	defer r.awaitCheckpoint(&err)
	r.editor, r.sync = tree.NewEditor(file, r.options.Floor), file.Sync
	last, err := r.content(file)
	if err != nil {
		return err
	}
	return r.finish(last)
}

func (r *receiver) finish(last record) error {
	if last.kind != end {
		return unexpected(last)
	}
	if err := r.in.expectEOF(); err != nil {
		return err
	}
	return r.sync()
}
