package restic

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// restic's exit codes, from its manual. Any but 0 is a failure.
const (
	exitIncomplete    = 3
	exitNoRepository  = 10
	exitLocked        = 11
	exitWrongPassword = 12
)

// These mark failures that a caller can do something about.
var (
	ErrNoRepository = errors.New("there is no repository")
	ErrLocked       = errors.New("the repository is locked")
	ErrDamaged      = errors.New("damaged")
	ErrPartialList  = errors.New("a snapshot cannot be read")
)

var (
	errCannotLock = volume.ErrPrecondition.Errorf("the repository's locks cannot be changed: see that the node may write to it")
	errLabel      = errors.New("an SELinux label cannot be changed")
)

var errNoProgram = volume.ErrPrecondition.Errorf("restic is not on the driver's PATH: install version %s or later", leastVersion)

// accessFailure matches the failures of access that restic does not retry: the repository does not open, the connection to an
// SFTP server has ended, or a read is forbidden.
var accessFailure = regexp.MustCompile(`unable to open (repository at|config file)|\) failed: ssh command exited|^Load\(.*\) failed: .*(permission denied|Access Denied)`)

// lockFailure matches a failure to write, read or remove a lock.
var lockFailure = regexp.MustCompile(`^(Save|Load|Remove)\(<lock/|unable to create lock in backend|invalid lock file`)

// restic repeats a request that fails for 15 minutes. A repository that does not open within openTimeout counts as
// unreachable. Later failures are left to restic for as long as the run makes progress.
const openTimeout = 10 * time.Second

const (
	maxLineBytes   = 64 << 10
	maxKeptLines   = 4
	maxQuotedBytes = 400
)

// lineWriter gives take each whole line, or the start of a very long one.
type lineWriter struct {
	take func(line []byte)
	line []byte
}

func (w *lineWriter) Write(data []byte) (int, error) {
	for piece := range bytes.Lines(data) {
		w.line = append(w.line, piece[:min(len(piece), maxLineBytes-len(w.line))]...)
		if piece[len(piece)-1] == '\n' {
			w.take(w.line)
			w.line = w.line[:0]
		}
	}
	return len(data), nil
}

// diagnosis reads the standard error of one run. It aborts a run that cannot succeed, and explains the exit code.
type diagnosis struct {
	secrets  secrets
	location string
	abort    context.CancelCauseFunc
	// followsSuccess is copied from the invocation. mayDropLock, if set, tells whether the run could do without a lock.
	followsSuccess bool
	mayDropLock    func() bool

	lastRetry atomic.Pointer[string] // a request that is being repeated, with its failure

	// The first lines and the last are quoted in errors.
	first  []string
	last   string
	isFull bool
	// hasAccessFailure is true if restic could not access the repository. That says nothing about damage.
	hasAccessFailure bool
	// restic exits with 0 although it could not read an attribute, the list of snapshots, or one snapshot of that list.
	lacksAttribute, lacksList, lacksSnapshot bool
	// restic also exits with 0 although the repository has refused to remove a file.
	wasRefused     bool
	hasLockFailure bool
	hasLabelError  bool
	openTimer      *time.Timer // runs from a failure to open the repository until a success
}

// take reads a line, which since restic 0.18 may be JSON.
func (d *diagnosis) take(line []byte) {
	var message struct {
		Message, Item string
		Error         struct{ Message string }
	}
	text := string(line)
	if json.Unmarshal(line, &message) == nil {
		text = cmp.Or(message.Message, message.Error.Message)
		if !strings.Contains(text, message.Item) {
			text = message.Item + ": " + text
		}
	}
	if strings.HasPrefix(text, "unable to open cache") {
		return // restic goes on without it.
	}
	d.isFull = d.isFull || strings.Contains(text, unix.ENOSPC.Error()) || strings.Contains(text, unix.EDQUOT.Error())
	d.wasRefused = d.wasRefused || strings.HasPrefix(text, "unable to remove ")
	d.hasLockFailure = d.hasLockFailure || lockFailure.MatchString(text)
	d.hasLabelError = d.hasLabelError || strings.Contains(text, " "+selinuxLabel+":")
	d.hasAccessFailure = d.hasAccessFailure || accessFailure.MatchString(text)
	d.lacksAttribute = d.lacksAttribute || strings.HasPrefix(text, "can not obtain extended attribute")
	d.lacksList = d.lacksList || strings.HasPrefix(text, "could not load snapshots")
	d.lacksSnapshot = d.lacksSnapshot || strings.HasPrefix(text, `Ignoring "`)
	text = strings.Join(strings.Fields(strings.TrimPrefix(d.secrets.redact(text), "Fatal: ")), " ")
	request, rest, isRetried := strings.Cut(text, " returned error, retrying after ")
	if isRetried {
		_, cause, _ := strings.Cut(rest, ": ")
		text = request + ": " + cause
	}
	text = strings.ToValidUTF8(text[:min(len(text), maxQuotedBytes)], "")
	if isRetried {
		d.lastRetry.Store(&text)
	}
	switch {
	case strings.Contains(text, " operation successful after "):
		d.lastRetry.Store(nil)
		d.stop()
	case isRetried && d.cannotLock():
		d.abort(errCannotLock)
	case isRetried && strings.HasPrefix(request, "Save(<lock/") && strings.Contains(text, unix.EROFS.Error()):
		d.abort(volume.ErrPrecondition.Errorf("the repository %s is read-only: mount it for writing", d.location))
	case d.isFull && !d.cannotLock():
		d.last = text
		d.abort(fullError(text)) // restic would keep retrying, and can hang.
	case isRetried && strings.Contains(request, "<config/") && strings.Contains(text, "bucket does not exist"):
		d.abort(d.explain(exitNoRepository)) // restic would go on trying, though its init makes the bucket.
	case isRetried && d.openTimer == nil && strings.Contains(request, "<config/") && !d.followsSuccess:
		failure := d.unavailable(text)
		d.openTimer = time.AfterFunc(openTimeout, func() { d.abort(failure) })
	case isRetried, text == "":
	case len(d.first) < maxKeptLines:
		d.first = append(d.first, text)
	default:
		d.last = text
	}
}

func (d *diagnosis) isRetryingSave() bool {
	retry := d.lastRetry.Load()
	return retry != nil && strings.HasPrefix(*retry, "Save(")
}

func (d *diagnosis) cannotLock() bool {
	return d.hasLockFailure && d.mayDropLock != nil && d.mayDropLock()
}

// stall returns the error of a run that has made no progress for some time. Any goroutine may call it.
func (d *diagnosis) stall(idle time.Duration) error {
	cause := fmt.Sprint("restic has made no progress for ", idle)
	if retry := d.lastRetry.Load(); retry != nil {
		cause += "; " + *retry
	}
	return d.unavailable(cause)
}

func (d *diagnosis) stop() {
	if d.openTimer != nil {
		d.openTimer.Stop()
		d.openTimer = nil
	}
}

func (d *diagnosis) unavailable(cause string) error {
	settings := "its address and credentials"
	if strings.HasPrefix(d.location, "sftp:") {
		// restic can end before it has passed on ssh's message, so the cause may not name these.
		settings = "its address, that it accepts the node's SSH key, and that the node knows the server's host key"
	}
	return volume.ErrUnavailable.Errorf("the repository %s keeps failing (%s): see that it can be reached and has room, and check %s", d.location, cause, settings)
}

// explain returns the error for an exit code, which is negative for a signal, or nil for a full success.
func (d *diagnosis) explain(code int) error {
	output := strings.Join(slices.DeleteFunc(append(d.first, d.last), func(line string) bool { return line == "" }), "; ")
	switch {
	case code < 0:
		return errMemory
	case code == exitNoRepository:
		return volume.ErrPrecondition.Errorf("%w at %s", ErrNoRepository, d.location)
	case code == exitLocked:
		return volume.ErrUnavailable.Errorf("%w (%s): try again; the lock of a node that has died goes after 30 minutes", ErrLocked, output)
	case code == exitWrongPassword:
		return volume.ErrPrecondition.Errorf("the password is wrong for the repository %s: put the right one in --backup-password-file", d.location)
	case code != 0 && d.cannotLock():
		return errCannotLock
	case d.isFull && code != 0:
		return fullError(output)
	case d.wasRefused:
		return volume.ErrPrecondition.Errorf("the repository %s refuses to remove files (%s): let the node delete there, or wait until the store's object lock has ended", d.location, output)
	case d.hasLabelError && code != 0:
		return fmt.Errorf("%w (%s)", errLabel, output)
	case code == exitIncomplete, d.lacksAttribute:
		return fmt.Errorf("restic could not read all of it (%s): look for the cause in the kernel's log", output)
	case d.lacksList, code != 0 && (d.hasAccessFailure || d.isRetryingSave()):
		return d.unavailable(output)
	case d.lacksSnapshot && code == 0, strings.Contains(output, "Error loading snapshot"):
		return fmt.Errorf("%w (%s): run \"hostpath-csi backup check\"", ErrPartialList, output)
	case code == 0:
		return nil
	}
	return fmt.Errorf("restic failed with exit code %d (%s)", code, output)
}

// fullError says that something which restic wrote to is full. Only the caller knows what that can be.
type fullError string

func (e fullError) Error() string { return "restic found no room (" + string(e) + ")" }
func (fullError) Unwrap() error   { return unix.ENOSPC }
