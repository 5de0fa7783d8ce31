package live

import (
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestEachTypeHasOneAttachedValue(t *testing.T) {
	type mine struct{ count atomic.Int32 }
	type yours struct{ count atomic.Int32 }
	v := new(Volume)
	if Peek[mine](v) != nil {
		t.Error("a new volume has a value")
	}
	var all sync.WaitGroup
	for range 100 {
		all.Go(func() { Attached[mine](v).count.Add(1) })
		all.Go(func() { Attached[yours](v).count.Add(2) })
	}
	all.Wait()
	if a, b := Peek[mine](v).count.Load(), Peek[yours](v).count.Load(); a != 100 || b != 200 {
		t.Errorf("the counts are %d and %d", a, b)
	}
}

func TestAUseEndsOnlyTheWorkThatNeedsTheVolumeIdle(t *testing.T) {
	v := new(Volume)
	backup, endBackup := v.BeginBackground(t.Context())
	defer endBackup()
	move, endMove := v.BeginWhileIdle(t.Context())
	defer endMove()
	v.NoteUse()
	if backup.Err() != nil || move.Err() == nil || v.Uses() != 1 {
		t.Errorf("after %d uses, the backup has %v and the move %v", v.Uses(), backup.Err(), move.Err())
	}
}

func TestARequestWaitsForBackgroundWorkButNotForAUsersCopy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		v := new(Volume)
		for range 2 {
			ctx, end := v.BeginBackground(t.Context())
			unpin := v.Pin()
			go func() {
				<-ctx.Done()
				time.Sleep(time.Second)
				unpin()
				end()
			}()
		}
		if err := v.AwaitUnpinned(t.Context()); err != nil {
			t.Errorf("with background work: %v", err)
		}
		defer v.Pin()()
		if v.AwaitUnpinned(t.Context()) == nil {
			t.Error("a volume that a user is copying was given to the request")
		}
	})
}
