package cli

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/mholt/archives"
	"github.com/spf13/cobra"
	"google.golang.org/grpc"

	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
)

// standardStream is the file name that means standard input or output.
const standardStream = "-"

// outFile is where a command saves a stream. A file appears only once it is whole and synced.
type outFile struct {
	path       string
	force      bool
	compressor archives.Compressor // nil for none
}

// opener starts the call that sends a stream.
type opener func() (grpc.ServerStreamingClient[wire.Chunk], error)

func (o *outFile) bind(cmd *cobra.Command) {
	cmd.Flags().BoolVar(&o.force, "force", false, "replace FILE if it exists")
}

// download saves the stream that open starts. Unless that goes to standard output, it then tells what is done.
func (o *outFile) download(cmd *cobra.Command, doing, done string, open opener) error {
	var saved byteCounter
	write := func(w io.Writer) error { return o.receive(cmd, doing, open, io.MultiWriter(w, &saved)) }
	if o.path != standardStream && !isRemote(cmd) {
		if err := o.save(write); err != nil {
			return err
		}
		return say(cmd, "%s to %s (%s).", done, o.path, display.Size(saved))
	}
	if display.IsTerminal(cmd.OutOrStdout()) {
		return failf(exitInvalid, "this would put binary data on the terminal: give a FILE, or redirect the output")
	}
	err := write(cmd.OutOrStdout())
	if err == nil && isRemote(cmd) {
		remark(cmd, "%s%d", sentPrefix, saved)
	}
	return err
}

type byteCounter int64

func (c *byteCounter) Write(data []byte) (int, error) {
	*c += byteCounter(len(data))
	return len(data), nil
}

func (o *outFile) receive(cmd *cobra.Command, doing string, open opener, w io.Writer) error {
	stream, err := open()
	if err != nil {
		return err
	}
	finish := func() error { return nil }
	if o.compressor != nil {
		compressed, err := o.compressor.OpenWriter(w)
		if err != nil {
			return err
		}
		w, finish = compressed, compressed.Close
	}
	progress := display.StartProgress(cmd.ErrOrStderr(), doing, 0)
	defer progress.Stop()
	for w := io.MultiWriter(w, progress); ; {
		chunk, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return finish()
		} else if err != nil {
			return err
		}
		if _, err := w.Write(chunk.GetData()); err != nil {
			return err
		}
	}
}

func (o *outFile) save(write func(io.Writer) error) error {
	if info, err := os.Lstat(o.path); err == nil && !info.Mode().IsRegular() {
		return failf(exitInvalid, "%s is not a regular file: name one, or give - and redirect the output", o.path)
	} else if err == nil && !o.force {
		return o.exists()
	}
	dir, err := os.Open(filepath.Dir(o.path))
	if err != nil {
		return err
	}
	defer func() { _ = dir.Close() }()
	partial, err := os.CreateTemp(dir.Name(), ".hostpath-csi-*.partial")
	if err != nil {
		return fmt.Errorf("cannot write %s: %w", o.path, err)
	}
	defer func() {
		_ = partial.Close()
		_ = os.Remove(partial.Name())
	}()
	if err := write(partial); err != nil {
		return err
	}
	if err := errors.Join(partial.Sync(), partial.Close()); err != nil {
		return err
	}
	// Look again: the copy may have taken hours.
	if _, err := os.Lstat(o.path); err == nil && !o.force {
		return o.exists()
	}
	if err := os.Rename(partial.Name(), o.path); err != nil {
		return err
	}
	return dir.Sync()
}

func (o *outFile) exists() error {
	return failf(exitConflict, "%s exists: choose another name, or give --force to replace it", o.path)
}
