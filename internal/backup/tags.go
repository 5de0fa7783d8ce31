package backup

import (
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/backup/restic"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// ownTag is on each of the driver's snapshots. The driver touches no other snapshot.
const ownTag = "hostpath-csi"

// kind says what one of the driver's snapshots is.
type kind string

const (
	dataKind    kind = "data"
	sealKind    kind = "seal"
	deletedKind kind = "deleted" // a note
	hereKind    kind = "here"    // a note
	unknownKind kind = ""        // it could not be read or understood
)

// entry is one of the driver's snapshots, as its tags describe it. Data has only an ID, a name and an installation.
type entry struct {
	volume.Backup
	kind         kind
	snapshot     string // its own ID in restic
	installation string // that made it
	ofSnapshot   bool   // it is the backup of a snapshot, and so shows an earlier time than its making
	// serial orders the seals and notes of a volume. It follows the clock, but never goes back with it.
	serial int64
	// incarnation and restoredFrom are the record's Restored and RestoredFrom; see incarnations.go.
	incarnation, restoredFrom int64
	// origin is that of the local.Input, unless the files' times cannot be trusted.
	origin string
	// unreadable is restic's complaint, in the entry that stands for all snapshots which cannot be read.
	unreadable string
}

// textTags, numberTags and flagTags name the fields that tags hold.
func (e *entry) textTags() map[string]*string {
	return map[string]*string{
		"kind": (*string)(&e.kind), "by": &e.installation, "id": &e.ID, "volume": &e.VolumeID, "name": &e.VolumeName, "claim": &e.Claim,
		"node": &e.Node, "maker": (*string)(&e.Maker), "plugin": &e.Content.Plugin, "owner": &e.Content.Owner, "origin": &e.origin, "inexact": &e.Inexact,
	}
}

func (e *entry) numberTags() map[string]*int64 {
	return map[string]*int64{
		"serial": &e.serial, "restored": &e.incarnation, "restored-from": &e.restoredFrom, "bytes": &e.Bytes, "size": &e.Content.Bytes, "least": &e.Content.LeastBytes,
		"charged": &e.Content.ChargedBytes, "takes": &e.Takes, "need": &e.Need,
	}
}

func (e *entry) flagTags() map[string]*bool {
	return map[string]*bool{"block": &e.Content.Image, "of-snapshot": &e.ofSnapshot}
}

// tags returns KEY=VALUE for each field that is set. Values are escaped as in a URL, since restic splits tags at commas.
func (e entry) tags() []string {
	tags := []string{ownTag}
	for key, text := range e.textTags() {
		if *text != "" {
			tags = append(tags, key+"="+strings.ReplaceAll(url.QueryEscape(*text), "%40", "@"))
		}
	}
	for key, number := range e.numberTags() {
		if *number != 0 {
			tags = append(tags, key+"="+strconv.FormatInt(*number, 10))
		}
	}
	if !e.Created.IsZero() {
		tags = append(tags, "at="+e.Created.UTC().Format(time.RFC3339Nano))
	}
	for key, isSet := range e.flagTags() {
		if *isSet {
			tags = append(tags, key)
		}
	}
	slices.Sort(tags[1:])
	return tags
}

// parseEntry reports false for a snapshot whose tags a user has changed, or a later release has written.
func parseEntry(s restic.Snapshot) (e entry, ok bool) {
	e.snapshot = s.ID
	texts, numbers, flags := e.textTags(), e.numberTags(), e.flagTags()
	for _, tag := range s.Tags {
		var err error
		switch key, value, _ := strings.Cut(tag, "="); {
		case texts[key] != nil:
			*texts[key], err = url.QueryUnescape(value)
		case numbers[key] != nil:
			*numbers[key], err = strconv.ParseInt(value, 10, 64)
		case key == "at":
			e.Created, err = time.Parse(time.RFC3339Nano, value)
		case flags[key] != nil:
			*flags[key] = true
		}
		if err != nil {
			return e, false
		}
	}
	e.Content.AnyKind = !e.Content.Image
	isOfVolume := ident.Node(e.VolumeID) != "" && e.serial > 0
	switch e.kind {
	case dataKind:
		return e, ident.IsBackupID(e.ID)
	case sealKind:
		return e, ident.IsBackupID(e.ID) && isOfVolume && e.Content.Bytes >= 0 && e.Content.LeastBytes >= 0
	case deletedKind, hereKind:
		return e, isOfVolume
	}
	return e, false
}

func (e entry) isScheduled() bool { return e.Maker == state.Schedule }
