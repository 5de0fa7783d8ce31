package backup

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/backup/local"
	"github.com/hostpath-csi/hostpath-csi/internal/backup/restic"
	"github.com/hostpath-csi/hostpath-csi/internal/schedule"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

const second, day = time.Second, 24 * time.Hour

var (
	errBroken = errors.New("broken")
	errDown   = volume.ErrUnavailable.Errorf("the repository is down")
)

// untilNext returns when the next backup is due for a volume that has just been backed up.
func (f *fixture) untilNext(name string) time.Duration {
	return schedule.UntilDue(idOf(name), volume.BackupScheduleOf(f.node.Record(idOf(name))), volume.Warmup{}, time.Now())
}

func TestABackupIsMadeAtOnceAndThenInEachPeriod(t *testing.T) {
	withService(t, func(_ *testing.T, f *fixture) {
		f.schedule("db", "daily=7")
		next := f.untilNext("db")
		f.wantCalls("read db", 3*day, 0, next, next+day)
		f.schedule("db", "none")
		f.wantCalls("read db", 3*day)
		f.wantBackups("db", "1 00h", "2 00h", "3 00h")
	})
}

func TestANewVolumeIsBackedUpAgainDuringItsWarmup(t *testing.T) {
	withService(t, func(_ *testing.T, f *fixture) {
		rec := record("db", "monthly=2", "none")
		rec.FirstUsed = time.Now().UnixNano()
		f.put("db", rec)
		f.wantCalls("read db", day, 0, 30*second, 10*time.Minute)
		f.wantBackups("db", "1 00h")
	})
}

func TestBackupsExpireOnlyAfterANewOneAndNeverAUsers(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		f.schedule("db", "daily=2")
		time.Sleep(5 * time.Hour)
		if err := f.backUp("db"); err != nil {
			t.Fatal(err)
		}
		time.Sleep(3 * day)
		f.wantBackups("db", "1 05h", "3 00h", "4 00h")
		if prunes := f.calls.since("prune", time.Now().Add(-4*day)); len(prunes) != 2 {
			t.Errorf("the repository was pruned after %v, want once for each expired backup", prunes)
		}

		f.calls.fail("save db", errBroken)
		f.schedule("db", "daily=1")
		time.Sleep(day)
		f.wantBackups("db", "1 05h", "3 00h", "4 00h")

		f.put("db", nil)
		time.Sleep(9 * day)
		f.wantBackups("db", "1 05h", "3 00h", "4 00h")
		if list, err := f.service.List(t.Context(), false); err != nil || !list[0].VolumeDeleted {
			t.Errorf("the repository does not know of the delete: %v, %v", list, err)
		}
	})
}

// The clock of synctest cannot be set. Moving the last backup's date the other way looks the same to the service.
func TestAJumpOfTheClockIsNoticedAndMadeUpOnce(t *testing.T) {
	for name, jump := range map[string]time.Duration{"forward": 400 * day, "back": -400 * day} {
		t.Run(name, func(t *testing.T) {
			withService(t, func(t *testing.T, f *fixture) {
				f.schedule("db", "daily=3")
				time.Sleep(time.Minute)
				f.repo.mu.Lock()
				for i, snapshot := range f.repo.snapshots {
					if e, _ := parseEntry(snapshot); e.kind == sealKind {
						e.Created, e.serial = e.Created.Add(-jump), e.serial-jump.Milliseconds()
						f.repo.snapshots[i].Tags = e.tags()
					}
				}
				f.repo.mu.Unlock()
				if _, err := f.service.List(t.Context(), false); err != nil { // This only updates the cached catalog.
					t.Fatal(err)
				}
				f.wantCalls("read db", 23*time.Hour, schedule.ClockCheckInterval-time.Minute)
				if list, err := f.service.List(t.Context(), false); err != nil || len(list) != 2 {
					t.Errorf("the backups are %v (%v), want both", list, err)
				}
			})
		})
	}
}

func TestFailedBackupsBackOffUntilASuccess(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		f.calls.fail("read db", errBroken)
		f.schedule("db", "daily=7")
		f.wantCalls("read db", time.Hour, 0, 10*second, 30*second, 70*second, 150*second, 310*second, 630*second, 1270*second, 2170*second, 3070*second)
		if f.status("db").Failure == nil {
			t.Error("the failure does not show")
		}

		f.calls.fail("read db", nil)
		f.schedule("db", "daily=8") // A change does not end the backoff.
		f.wantCalls("read db", time.Hour, 370*second)
		if err := f.status("db").Failure; err != nil {
			t.Errorf("the failure still shows: %v", err)
		}

		f.calls.fail("read db", errBroken)
		next := f.untilNext("db")
		f.wantCalls("read db", next+time.Minute, next, next+10*second, next+30*second)

		f.calls.fail("read often", errBroken)
		f.schedule("often", "15s=1")
		f.wantCalls("read often", time.Minute, 0, 10*second, 25*second, 40*second, 55*second)
	})
}

func TestAFailedMaintenanceBacksOffAndIsReportedWhenItRepeats(t *testing.T) {
	withService(t, func(_ *testing.T, f *fixture) {
		f.schedule("db", "monthly=1")
		for range 2 { // The second round finds the backoff reset.
			time.Sleep(time.Minute)
			f.calls.fail("list", errDown)
			f.schedule("db", "monthly=1")
			f.wantProblems(0)
			f.wantCalls("list", 20*second, 0, 2*second, 6*second, 14*second)
			f.wantProblems(1)
			f.calls.fail("list", nil)
			f.wantCalls("list", 2*time.Hour, 10*second, time.Hour+10*second)
			f.wantProblems(0)
		}
	})
}

func TestOthersLocksAreReportedOnlyAfterADay(t *testing.T) {
	withService(t, func(_ *testing.T, f *fixture) {
		f.calls.fail("forget", restic.ErrLocked)
		f.schedule("db", "daily=1")
		time.Sleep(f.untilNext("db") + lockedTooLong - time.Minute)
		f.wantProblems(0)
		time.Sleep(time.Hour)
		f.wantProblems(1)
	})
}

func TestOnlyWhatIsDueIsBackedUpAfterARestart(t *testing.T) {
	withService(t, func(_ *testing.T, f *fixture) {
		f.schedule("hourly", "hourly=9")
		f.schedule("daily", "daily=9")
		f.stop()
		time.Sleep(5 * time.Hour)
		f.start()
		f.wantBackups("hourly", "1 00h", "1 05h")
		f.wantBackups("daily", "1 00h")
	})
}

func TestAnExpiryAndAPruneAreStillDueAfterARestart(t *testing.T) {
	withService(t, func(_ *testing.T, f *fixture) {
		f.calls.fail("forget", errDown)
		f.calls.fail("prune", errDown)
		f.schedule("db", "daily=1")
		time.Sleep(day + time.Hour)
		f.wantBackups("db", "1 00h", "2 00h")

		f.stop()
		f.calls.fail("forget", nil)
		f.start()
		f.wantBackups("db", "2 00h")
		f.wantProblems(1)

		f.stop()
		time.Sleep(time.Minute)
		f.calls.fail("prune", nil)
		f.start()
		f.wantCalls("prune", 9*time.Hour, 0)
		f.wantProblems(0)
	})
}

func TestAFailureOutlastsARestartButAStopIsNone(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		f.schedule("db", "none")
		f.calls.fail("save db", errDown)
		if err := f.backUp("db"); !errors.Is(err, errDown) {
			t.Fatalf("got %v", err)
		}
		f.restart()
		if err := f.status("db").Failure; err == nil || !strings.Contains(err.Error(), "is down") {
			t.Errorf("the failure is %v", err)
		}
		time.Sleep(failureShown)
		if err := f.status("db").Failure; err != nil {
			t.Errorf("a volume without a schedule still shows %v", err)
		}

		f.calls.hang("list")
		f.restart()
		f.schedule("new", "daily=1")
		f.restart()
		if err := f.status("new").Failure; err != nil {
			t.Errorf("the stop shows as %v", err)
		}
	})
}

func TestAnInterruptedBackupIsResumedBeforeAnyPrune(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		began := time.Now()
		f.calls.hang("save db")
		f.schedule("db", "daily=1")
		time.Sleep(time.Minute)
		f.stop()
		f.calls.on("save db", func(context.Context) error {
			time.Sleep(time.Minute)
			return nil
		})
		f.start()
		f.wantCalls("reindex", 2*time.Hour, 0)
		f.wantBackups("db", "1 00h")
		if prunes := f.calls.since("prune", began); len(prunes) != 1 || prunes[0] < 2*time.Minute {
			t.Errorf("the repository was pruned after %v, want once after the backup", prunes)
		}
	})
}

func TestBackupsAreVerifiedAtTheirInterval(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		f.put("db", record("db", "monthly=1", "7d"))
		f.put("never", record("never", "monthly=1", "none"))
		f.put("unprotected", record("unprotected", "none", "1h"))
		f.wantCalls("verify db", 10*day, day, 8*day)
		f.restart()
		f.wantCalls("verify db", 6*day, 5*day)
		if status := f.status("db"); time.Since(status.Verified) != day || status.VerifyFailure != nil {
			t.Errorf("the status is %+v", status)
		}
		for _, name := range []string{"verify never", "verify unprotected"} {
			if calls := f.calls.since(name, time.Now().Add(-20*day)); len(calls) > 0 {
				t.Errorf("%q was called after %v", name, calls)
			}
		}
		time.Sleep(time.Minute)
		f.put("db", record("db", "monthly=1", "1h"))
		f.wantCalls("verify db", 90*time.Minute, 0, time.Hour)
	})
}

func TestATrialThatDoesNotPassIsRepeatedSooner(t *testing.T) {
	for name, c := range map[string]struct {
		call      string
		err       error
		retry     time.Duration
		isFailure bool
	}{
		"damaged":      {"dump", errBroken, trialRetry, true},
		"out of reach": {"dump", errDown, outageRetry, true},
		"no room":      {"verify db", volume.ErrNoRoom.Errorf("a volume needs the room"), trialRetry, false},
	} {
		t.Run(name, func(t *testing.T) {
			withService(t, func(t *testing.T, f *fixture) {
				f.calls.fail(c.call, c.err)
				f.put("db", record("db", "monthly=1", "7d"))
				f.wantCalls("verify db", day+time.Minute, day)
				f.restart()
				if status := f.status("db"); (status.VerifyFailure != nil) != c.isFailure || (status.VerifySkipped != "") == c.isFailure {
					t.Errorf("the status is %+v", status)
				}
				f.calls.fail(c.call, nil)
				f.wantCalls("verify db", 6*day, c.retry-time.Minute)
				if status := f.status("db"); status.Verified.IsZero() || status.VerifyFailure != nil || status.VerifySkipped != "" {
					t.Errorf("the status is %+v", status)
				}
			})
		})
	}
}

func TestAPreemptedBackupIsNoFailureAndItsDataIsNoBackup(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		f.calls.fail("check db", local.ErrGaveWay)
		f.schedule("db", "daily=1")
		f.wantBackups("db")
		if err := f.status("db").Failure; err != nil || len(f.repo.snapshots) > 0 {
			t.Errorf("the failure is %v, and the repository holds %v", err, f.repo.snapshots)
		}
		f.calls.fail("check db", nil)
		f.wantCalls("read db", time.Hour, 0, 10*second)
		f.wantBackups("db", "1 00h")
	})
}

func TestAVolumeThatHangsDelaysNoOtherBackup(t *testing.T) {
	withService(t, func(_ *testing.T, f *fixture) {
		f.calls.hang("read hung")
		f.schedule("hung", "hourly=1")
		f.schedule("db", "hourly=9")
		f.wantCalls("read hung", 3*time.Hour, 0)
		f.wantBackups("db", "1 00h", "1 01h", "1 02h")
	})
}

func TestAStalledUploadReleasesItsSlot(t *testing.T) {
	withService(t, func(_ *testing.T, f *fixture) {
		for _, name := range []string{"a", "b"} {
			f.calls.hang("save " + name)
			f.schedule(name, "daily=1")
		}
		f.schedule("db", "daily=1")
		f.wantCalls("read db", time.Hour)
		f.repo.stalled["a"]()
		f.wantBackups("db", "1 01h")
	})
}
