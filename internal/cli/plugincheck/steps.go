package plugincheck

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/storage/builtins"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

type step struct {
	name string
	// run returns what it saw, if all is well.
	run func(context.Context) (string, error)
	// vital is set if the later steps make no sense after this one has failed.
	vital bool
}

func (c *checker) steps() []step {
	return []step{
		{"fingerprint", c.fingerprint, true},
		{"create", c.createFirst, true},
		{"create again", c.createAgain, true},
		{"reboot", c.reboot, true},
		{"second volume", c.secondVolume, true},
		{"grow", c.grow, false},
		{"delete", c.deleteMain, true},
		{"delete again", c.deleteAgain, false},
		{"delete unknown", c.deleteUnknown, false},
	}
}

func (c *checker) fingerprint(ctx context.Context) (string, error) {
	if err := builtins.CheckExecutableName(filepath.Base(c.cfg.File)); err != nil {
		return "", err
	}
	version, err := c.plugin.Fingerprint(ctx)
	return "version " + version, err
}

func (c *checker) createFirst(ctx context.Context) (string, error) {
	c.main = c.newVolume()
	err := c.create(ctx, c.main)
	if errors.Is(err, volume.ErrDeclined) {
		if left := slices.Concat(c.scratch.attachments(), c.scratch.files()); len(left) > 0 {
			err = fmt.Errorf("%w; it also left %q: clean up before a non-zero exit, since no delete follows", err, left[0])
		}
	}
	if err != nil {
		return "", err
	}
	if err := c.main.checkSize(); err != nil {
		return "", err
	}
	return c.main.String(), c.main.mark()
}

// recreate runs create for the main volume, which must keep its data whatever the plugin answers.
func (c *checker) recreate(ctx context.Context) error {
	before := c.main.found
	refusal := c.create(ctx, c.main)
	if refusal != nil && !errors.Is(refusal, volume.ErrDeclined) {
		return refusal
	}
	if !c.main.intact() {
		if refusal != nil {
			return fmt.Errorf("the data is gone: after a failure, remove only what that run has made (%s)", refusal.Error())
		}
		return errors.New("the data is gone: create must keep what a volume holds")
	}
	if now := c.main.found; now.Replaces(before.record()) {
		return errors.New("the volume is a new directory, which the driver takes for an empty stand-in: keep the directory itself")
	}
	if count := layers(c.main.found.RealPath); count > 1 {
		return fmt.Errorf("%d mounts are stacked on the volume: mount only if it is not mounted", count)
	}
	return refusal
}

func (c *checker) createAgain(ctx context.Context) (string, error) {
	before := c.main.answer
	if err := c.recreate(ctx); errors.Is(err, volume.ErrDeclined) {
		return "", fmt.Errorf("%w: create must succeed for a volume that exists", err)
	} else if err != nil {
		return "", err
	}
	if now := c.main.answer; now != before {
		return "", fmt.Errorf("the answer changed from %q of %d bytes to %q of %d: the same request must get the same answer",
			before.Path, before.Bytes, now.Path, now.Bytes)
	}
	return "the same answer, and the data kept", nil
}

func (c *checker) reboot(ctx context.Context) (string, error) {
	switch found := c.main.found; {
	case !slices.Contains(c.scratch.attachments(), found.RealPath) && (!c.scratch.holds(found.RealPath) || len(c.scratch.attachments()) == 0):
		return "", verdictError{Skip, "the volume has no mount or loop device in the scratch directory"}
	case found.Info.InMemory && !found.isDevice():
		return "", verdictError{Skip, "the volume is in memory"}
	}
	if err := c.scratch.release(); err != nil {
		return "", verdictError{Skip, err.Error()}
	}
	if err := c.recreate(ctx); err != nil {
		return "", fmt.Errorf("after its mounts and loop devices were released, %w", err)
	}
	return "back with its data after its mounts and loop devices were released", nil
}

func (c *checker) secondVolume(ctx context.Context) (string, error) {
	other := c.newVolume()
	if err := c.create(ctx, other); err != nil {
		return "", err
	}
	if err := c.delete(ctx, other); err != nil {
		return "", err
	}
	if !c.main.intact() {
		return "", errors.New("creating and deleting it destroyed the first volume's data: touch only the volume that is named")
	}
	return "a path of its own, and the first volume unharmed", nil
}

func (c *checker) grow(ctx context.Context) (string, error) {
	v := c.main
	answered, capacity := v.answer.Bytes, v.found.capacity
	v.request.MinBytes *= 2
	v.request.MaxBytes *= 2
	err := c.recreate(ctx)
	switch {
	case errors.Is(err, volume.ErrDeclined):
		return "", verdictError{Warn, "its volumes cannot be expanded: " + err.Error()}
	case err != nil:
		return "", err
	case v.answer.Bytes > 0 && v.answer.Bytes <= answered && v.answer.Bytes < v.request.MinBytes:
		return "", fmt.Errorf("it reported success but did not grow from %s to %s: grow, or fail", volume.Human(answered), volume.Human(v.request.MinBytes))
	case v.answer.Bytes > answered && capacity > 0 && capacity <= answered && v.found.capacity <= capacity:
		return "", fmt.Errorf("it reported %s, but the volume still holds %s: grow the filesystem or device too",
			volume.Human(v.answer.Bytes), volume.Human(v.found.capacity))
	}
	return v.String() + ", and the data kept", v.checkSize()
}

func (c *checker) deleteMain(ctx context.Context) (string, error) {
	if err := c.delete(ctx, c.main); err != nil {
		return "", err
	}
	if left := c.scratch.lastingAttachments(); len(left) > 0 {
		return "", fmt.Errorf("it left %q mounted or attached: release what create set up", left[0])
	}
	// A device's node may well outlast the device.
	if _, err := os.Lstat(c.main.request.Path); err == nil && !c.main.found.isDevice() {
		return "", fmt.Errorf("it left %q: remove what create made", c.main.request.Path)
	}
	if left := c.scratch.files(); len(left) > 0 {
		return "", verdictError{Warn, fmt.Sprintf("it left %q", left[0])}
	}
	return "nothing left", nil
}

func (c *checker) deleteAgain(ctx context.Context) (string, error) {
	if err := c.delete(ctx, c.main); err != nil {
		return "", fmt.Errorf("%w: delete must succeed for a volume that is gone", err)
	}
	return "succeeds", nil
}

func (c *checker) deleteUnknown(ctx context.Context) (string, error) {
	if err := c.delete(ctx, c.newVolume()); err != nil {
		return "", fmt.Errorf("%w: delete also rolls back a create that never got to make anything", err)
	}
	return "succeeds", nil
}
