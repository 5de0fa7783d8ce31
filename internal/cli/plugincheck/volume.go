package plugincheck

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/google/uuid"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

const markerName = "plugin-check"

type testVolume struct {
	// request has the last accepted answer as its Path. A rejected one must never reach a delete.
	request volume.Request
	answer  volume.Answer
	found   storage
	// marker is the data that the volume must keep.
	marker []byte
}

// storage is what is at the path of an answer.
type storage struct {
	volume.Location
	capacity int64 // of a device or a whole filesystem; else 0
}

// record returns what the driver would have recorded of the storage.
func (s storage) record() *state.Volume {
	rec := new(state.Volume)
	s.Apply(rec)
	return rec
}

func (s storage) isDevice() bool { return s.Kind == state.Device }

func (c *checker) newVolume() *testVolume {
	id := uuid.NewString()
	size := volume.Bounds(volume.Range{Min: c.cfg.Bytes}, volume.DefaultBytes).Min
	return &testVolume{request: volume.Request{
		ID: id, Name: "check-" + id[:8], Namespace: volume.DefaultNamespace, Parameters: maps.Clone(c.cfg.Parameters),
		MinBytes: size, MaxBytes: size, VolumesDir: c.scratch.volumes(), Path: filepath.Join(c.scratch.volumes(), id),
	}}
}

func (c *checker) create(ctx context.Context, v *testVolume) error {
	answer, err := c.plugin.Create(ctx, v.request)
	if !errors.Is(err, volume.ErrDeclined) && !slices.Contains(c.made, v) {
		c.made = append(c.made, v)
	}
	if err != nil {
		return err
	}
	found, err := examine(answer)
	if err == nil {
		err = c.checkPlace(v, found)
	}
	if err != nil {
		return fmt.Errorf("it answered with a bad path: %w", err)
	}
	v.request.Path, v.answer, v.found = filepath.Clean(answer.Path), answer, found
	return nil
}

func (c *checker) delete(ctx context.Context, v *testVolume) error {
	err := c.plugin.Delete(ctx, v.request)
	if err == nil {
		c.made = slices.DeleteFunc(c.made, func(other *testVolume) bool { return other == v })
	}
	return err
}

func examine(answer volume.Answer) (s storage, err error) {
	switch s.Location, err = volume.Locate(answer); {
	case err != nil:
	case s.isDevice():
		s.capacity, err = fspath.Size(s.RealPath)
	case s.Info.MountRoot:
		var u volume.Usage
		u, err = volume.StatFilesystem(s.RealPath)
		s.capacity = u.TotalBytes
	}
	return s, err
}

func (c *checker) checkPlace(v *testVolume, found storage) error {
	for _, dir := range []string{c.scratch.volumes(), c.scratch.runs(), c.pluginDir} {
		if fspath.Within(dir, found.RealPath) {
			return fmt.Errorf("%q is or holds the driver's directory %s: give each volume a directory of its own", found.RealPath, dir)
		}
	}
	for _, other := range c.made {
		if path := other.found.RealPath; other != v && path != "" && (fspath.Overlap(path, found.RealPath)) {
			return fmt.Errorf("%q overlaps another volume: build the path from DHV_VOLUME_ID", found.RealPath)
		}
	}
	// The check writes to the volume and has it deleted, which it must not do to someone's files.
	if path := found.RealPath; !found.isDevice() && !c.scratch.holds(path) && path != v.found.RealPath && !backing.IsNewOrEmpty(path, c.began) {
		return fmt.Errorf("%q held files before the check began, so it is left alone: point the plugin at a new place", path)
	}
	return nil
}

func (v *testVolume) String() string {
	kind := "a directory"
	if v.found.isDevice() {
		kind = "a block device"
	}
	if v.answer.Bytes == 0 {
		return kind + " with no size reported"
	}
	return kind + " of " + volume.Human(v.answer.Bytes)
}

func (v *testVolume) checkSize() error {
	size, asked := v.found.Bytes, v.request.MinBytes
	switch _, err := volume.Granted(size, 0, state.Bounds{Min: asked}); {
	case err != nil:
		return fmt.Errorf("it made %s where %s was asked for: make at least DHV_CAPACITY_MIN_BYTES", volume.Human(size), volume.Human(asked))
	case v.found.capacity > 0 && v.found.capacity < size/4:
		return fmt.Errorf("it reported %s, but the volume holds only %s: report the real size", volume.Human(size), volume.Human(v.found.capacity))
	}
	return nil
}

// mark puts data in the volume. A device that holds something already is only read.
func (v *testVolume) mark() error {
	path, flags := filepath.Join(v.found.RealPath, markerName), os.O_CREATE|os.O_EXCL
	if v.found.isDevice() {
		path, flags = v.found.RealPath, 0
		var err error
		if v.marker, err = v.read(); err != nil || len(bytes.Trim(v.marker, "\x00")) > 0 {
			return err
		}
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_SYNC|flags, 0o600)
	if err == nil {
		_, err = file.WriteString(rand.Text())
		err = errors.Join(err, file.Close())
	}
	if err == nil {
		v.marker, err = v.read()
	}
	if err != nil {
		return fmt.Errorf("the volume cannot be written: %w", err)
	}
	return nil
}

func (v *testVolume) read() ([]byte, error) {
	path := v.found.RealPath
	if !v.found.isDevice() {
		path = filepath.Join(path, markerName)
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	data, err := io.ReadAll(io.LimitReader(file, volume.MiB))
	return data, errors.Join(err, file.Close())
}

func (v *testVolume) intact() bool {
	data, err := v.read()
	return err == nil && bytes.Equal(data, v.marker)
}
