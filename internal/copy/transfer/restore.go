package transfer

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// Restorer reads backups. Each method fails unless it has given all of the data, undamaged.
type Restorer interface {
	// RestoreFiles fills an empty directory, which Attacher.Visit has mounted at the path visited.
	RestoreFiles(ctx context.Context, b volume.Backup, visited string) error
	RestoreImage(ctx context.Context, b volume.Backup, w io.Writer) error
}

// backupSource is the part of a Source that is a backup.
type backupSource struct {
	volume.Backup
	restorer Restorer
}

// FromBackup returns a backup as a source.
func FromBackup(b volume.Backup, restorer Restorer) *Source {
	return &Source{Content: &b.Content, backup: &backupSource{b, restorer}}
}

// Backup returns the backup that a source is, or the zero value. The source may be nil.
func (s *Source) Backup() volume.Backup {
	if s == nil || s.backup == nil {
		return volume.Backup{}
	}
	return s.backup.Backup
}

// restoreFiles goes through a mount, which gives the directory the name that it has in the backup. So its own mode,
// owner and attributes come back too.
func (c *Copier) restoreFiles(ctx context.Context, b *backupSource, dir string, floor *tree.Floor) error {
	return Explain(c.attacher.Visit(ctx, volume.Storage{ID: b.ID, Path: dir}, func(visited string) error {
		return floor.Enforce(ctx, func(ctx context.Context) error { return b.restorer.RestoreFiles(ctx, b.Backup, visited) })
	}))
}

func (b *backupSource) restoreImage(ctx context.Context, to *os.File, floor *tree.Floor) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, w := io.Pipe()
	ended := make(chan error, 1)
	go func() {
		err := b.restorer.RestoreImage(ctx, b.Backup, w)
		_ = w.CloseWithError(err)
		ended <- err
	}()
	err := tree.FillImage(ctx, stream, b.Content.Bytes, to, floor)
	if err == nil {
		if _, end := stream.Read(make([]byte, 1)); !errors.Is(end, io.EOF) {
			err = cmp.Or(end, errors.New("its image is longer than the backup says: run \"hostpath-csi backup check\""))
		}
	}
	cancel()
	_ = stream.Close()
	return Explain(cmp.Or(err, <-ended))
}
