// Package builtin holds what the built-in plugins have in common: their parameters and their way to the trash.
package builtin

import (
	"errors"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/hostpath-csi/hostpath-csi/internal/trash"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol"
)

// Root reads the parameters mode, uid and gid, and refuses any other that is not among extra.
func Root(plugin string, parameters map[string]string, extra ...string) (hostvol.Root, error) {
	known := append([]string{"mode", "uid", "gid"}, extra...)
	for _, key := range slices.Sorted(maps.Keys(parameters)) {
		if !slices.Contains(known, key) {
			return hostvol.Root{}, hostvol.ErrInvalid.Errorf(
				"plugin %s has no parameter %q: it takes %s, beside the driver's plugin, namespace, disk, shared and volatile",
				plugin, key, strings.Join(known, ", "))
		}
	}
	mode, modeErr := number(parameters, "mode", 8, 0o7777, "an octal mode such as 0750")
	uid, uidErr := number(parameters, "uid", 10, math.MaxUint32-1, "a numeric user ID such as 1000")
	gid, gidErr := number(parameters, "gid", 10, math.MaxUint32-1, "a numeric group ID such as 1000")
	return hostvol.Root{Mode: mode, UID: uid, GID: gid}, errors.Join(modeErr, uidErr, gidErr)
}

func number(parameters map[string]string, key string, base int, most uint64, want string) (*uint32, error) {
	text, given := parameters[key]
	if !given {
		return nil, nil
	}
	n, err := strconv.ParseUint(text, base, 32)
	if err != nil || n > most {
		return nil, hostvol.ErrInvalid.Errorf("parameter %s is %q: give %s", key, text, want)
	}
	return new(uint32(n)), nil
}

// Trash gets rid of a volume's entry, in the same time whatever it holds.
func Trash(req hostvol.Request) error { return trash.Move(req.Path, req.TrashDir) }
